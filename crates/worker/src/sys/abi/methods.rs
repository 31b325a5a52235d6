//! The methods of torch's backends that make a collective, known by their mangled names.

use rankwatch_core::types::call::Op;

const CLASSES: [&str; 3] = [
    "_ZN4c10d16ProcessGroupGloo",
    "_ZN4c10d16ProcessGroupNCCL",
    "_ZN4c10d5nccl216ProcessGroupNCCL",
];

/// A new method is one line here.
const METHODS: [(&str, Op); 27] = [
    ("allreduce", Op::AllReduce),
    ("allreduce_coalesced", Op::AllReduce),
    ("allreduce_sparse", Op::AllReduce),
    ("allgather", Op::AllGather),
    ("allgather_coalesced", Op::AllGather),
    ("allgather_into_tensor_coalesced", Op::AllGather),
    ("_allgather_base", Op::AllGather),
    ("all_gather_single", Op::AllGather),
    ("all_gather_single_coalesced", Op::AllGather),
    ("reduce_scatter", Op::ReduceScatter),
    ("reduce_scatter_tensor_coalesced", Op::ReduceScatter),
    ("_reduce_scatter_base", Op::ReduceScatter),
    ("reduce_scatter_single", Op::ReduceScatter),
    ("reduce_scatter_single_coalesced", Op::ReduceScatter),
    ("alltoall", Op::AllToAll),
    ("alltoall_base", Op::AllToAll),
    ("all_to_all_single", Op::AllToAll),
    ("broadcast", Op::Broadcast),
    ("reduce", Op::Reduce),
    ("gather", Op::Gather),
    ("gather_single", Op::Gather),
    ("gather_into_tensor", Op::Gather),
    ("scatter", Op::Scatter),
    ("barrier", Op::Barrier),
    ("send", Op::Send),
    ("recv", Op::Recv),
    ("recvAnysource", Op::Recv),
];

/// The most arguments of any method, besides the result and the object.
pub const WORDS: usize = 5;
/// A backend's virtual table has a hooked method among this many entries.
pub const TABLE_PREFIX: usize = 64;

/// A kind of parameter, from its demangled type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parameter {
    Tensor,
    Tensors,
    TensorLists,
    Sizes,
    Int,
    Options,
}

/// The operation and parameters of a method to hook.
pub fn recognise(symbol: &[u8]) -> Option<(Op, Option<Vec<Parameter>>)> {
    CLASSES.iter().find(|class| symbol.starts_with(class.as_bytes()))?;
    let text = cpp_demangle::Symbol::new(symbol).ok()?.demangle().ok()?;
    let (path, list) = text.strip_suffix(')')?.split_once('(')?;
    let (class, name) = path.rsplit_once("::")?;
    let (_, op) = METHODS.iter().find(|(method, _)| *method == name)?;
    if !(class.ends_with("::ProcessGroupGloo") || class.ends_with("::ProcessGroupNCCL")) {
        return None;
    }
    let mut depth = 0;
    let types = list.split(|c| {
        depth += i32::from(c == '<') - i32::from(c == '>');
        c == ',' && depth == 0
    });
    let parameters = types.map(|name| match name.trim() {
        "int" => Some(Parameter::Int),
        "at::Tensor&" => Some(Parameter::Tensor),
        name if !name.ends_with('&') => None,
        name if name.starts_with("std::vector<at::Tensor,") => Some(Parameter::Tensors),
        name if name.starts_with("std::vector<std::vector<at::Tensor,") => {
            Some(Parameter::TensorLists)
        }
        name if name.starts_with("std::vector<long,") => Some(Parameter::Sizes),
        name if name.ends_with("Options const&") => Some(Parameter::Options),
        _ => None,
    });
    Some((
        *op,
        parameters.collect::<Option<Vec<_>>>().filter(|parameters| parameters.len() <= WORDS),
    ))
}
