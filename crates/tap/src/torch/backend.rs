//! Taps the virtual methods of torch's Gloo and NCCL backends.
//!
//! Every collective passes through one, whether it comes from Python, DDP's reducer or compiled
//! code, and here its group and its arguments are known. All of these methods return a smart
//! pointer through a hidden first argument and take only words, so one shape of tap fits all.

use std::cell::Cell;
use std::sync::OnceLock;

use rankwatch_core::call::Op;

use super::arguments::{self, Arguments, Parameter};
use crate::calls::{self, Refused};
use crate::elf::Import;
use crate::hook::Finally;
use crate::{errors, groups, keeper, nccl};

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
const WORDS: usize = 5;
/// A backend's virtual table has a tapped method among this many entries.
const TABLE_PREFIX: usize = 64;

type Tap = extern "C-unwind" fn(usize, usize, usize, usize, usize, usize, usize) -> usize;

struct Method {
    real: Tap,
    op: Op,
    parameters: Vec<Parameter>,
}

macro_rules! taps {
    ($($row:literal)*) => {
        [$(tap::<{ $row * 8 }>, tap::<{ $row * 8 + 1 }>, tap::<{ $row * 8 + 2 }>, tap::<{ $row * 8 + 3 }>,
           tap::<{ $row * 8 + 4 }>, tap::<{ $row * 8 + 5 }>, tap::<{ $row * 8 + 6 }>, tap::<{ $row * 8 + 7 }>),*]
    };
}
static TAPS: [Tap; 80] = taps!(0 1 2 3 4 5 6 7 8 9);
static TAPPED: [OnceLock<Method>; 80] = [const { OnceLock::new() }; 80];

extern "C-unwind" fn tap<const N: usize>(
    result: usize,
    backend: usize,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
) -> usize {
    TAPPED[N].get().map_or(result, |method| method.call(result, backend, [a, b, c, d, e]))
}

impl Method {
    fn call(&self, result: usize, backend: usize, words: [usize; WORDS]) -> usize {
        let [a, b, c, d, e] = words;
        let real = || (self.real)(result, backend, a, b, c, d, e);
        // Some methods are made of others.
        let outermost = calls::current().is_none();
        let group = keeper::get().filter(|_| outermost).and_then(|_| groups::at(backend));
        // SAFETY: the parameters come from the method's mangled name.
        let arguments = unsafe { Arguments::new(&self.parameters, &words) };
        let call = group.and_then(|group| Some((group, arguments.read(self.op, group)?)));
        let Some((group, (route, signature, comparable))) = call else {
            return real();
        };
        if let Err(Refused) = calls::enter(group, route, signature, comparable) {
            // An exception would leave NCCL's batch open for good, so that fails at its end.
            if !nccl::is_batching() {
                arguments::throw(errors::REFUSAL);
            }
            return real();
        }
        let returned = Cell::new(false);
        let _leave = Finally(|| calls::leave(returned.get()));
        let work = real();
        if group.on_gpu {
            nccl::after_call();
        }
        returned.set(true);
        work
    }
}

/// The operation and parameters of a method to tap.
fn recognise(symbol: &[u8]) -> Option<(Op, Option<Vec<Parameter>>)> {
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
    Some((*op, parameters.collect::<Option<Vec<_>>>().filter(|it| it.len() <= WORDS)))
}

/// False if some method has a form that is not known, so that calls would go unrecorded.
pub fn attach(imports: &[Import]) -> bool {
    let virtuals = imports.iter().filter(|import| import.in_virtual_table);
    let found = virtuals.filter_map(|import| Some((import, recognise(import.name)?)));
    let known =
        found.map(|(import, (op, parameters))| Some((import, op, parameters?, import.target()?)));
    let Some(methods) = known.collect::<Option<Vec<_>>>().filter(|it| it.len() <= TAPS.len())
    else {
        return false;
    };
    let mut places = methods.into_iter().zip(TAPS.iter().zip(&TAPPED));
    places.all(|((import, op, parameters, real), (tap, method))| {
        // SAFETY: a method ignores the words beyond its own arguments.
        let real = unsafe { std::mem::transmute::<usize, Tap>(real) };
        method.set(Method { real, op, parameters }).is_ok() && import.redirect(*tap as usize)
    })
}

/// # Safety
/// `backend` must be the address of a live `c10d::Backend`.
pub unsafe fn is_tapped(backend: usize) -> bool {
    // SAFETY: the object begins with its virtual table, and more data follows that.
    let table = unsafe { &**(backend as *const *const [usize; TABLE_PREFIX]) };
    TAPS.iter().any(|tap| table.contains(&(*tap as usize)))
}
