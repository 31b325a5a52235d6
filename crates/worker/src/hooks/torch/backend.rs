//! Hooks the virtual methods of torch's Gloo and NCCL backends.
//!
//! Every collective passes through one, whether it comes from Python, DDP's reducer or compiled
//! code, and here its group and its arguments are known. All of these methods return a smart
//! pointer and take only words, so one shape of hook fits all.

use std::cell::Cell;
use std::sync::OnceLock;

use rankwatch_core::types::call::Op;

use super::arguments::Arguments;
use super::lazy;
use crate::hooks::nccl;
use crate::state::calls::{self, Refused};
use crate::state::{damage, failures, groups, keeper};
use crate::sys::abi::methods::{Parameter, TABLE_PREFIX, WORDS, recognise};
use crate::sys::abi::returned::{self, Entry, returning_object};
use crate::sys::abi::{self, nccl2};
use crate::sys::elf::Import;
use crate::sys::patch::Finally;

struct Method {
    real: usize,
    op: Op,
    parameters: Vec<Parameter>,
    /// Its class is the one to which `nccl-lazy` passes calls.
    may_be_inner: bool,
}

macro_rules! entries {
    ($($row:literal)*) => {
        [$(entries!($row, 0), entries!($row, 1), entries!($row, 2), entries!($row, 3),
           entries!($row, 4), entries!($row, 5), entries!($row, 6), entries!($row, 7)),*]
    };
    ($row:literal, $column:literal) => {
        returning_object!(entry::<{ $row * 8 + $column }>)
    };
}
static ENTRIES: [Entry; 112] = entries!(0 1 2 3 4 5 6 7 8 9 10 11 12 13);
static HOOKED: [OnceLock<Method>; ENTRIES.len()] = [const { OnceLock::new() }; ENTRIES.len()];

extern "C-unwind" fn entry<const N: usize>(
    result: usize,
    backend: usize,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
) -> usize {
    HOOKED[N].get().map_or(result, |method| method.call(result, backend, [a, b, c, d, e]))
}

impl Method {
    fn call(&self, result: usize, backend: usize, words: [usize; WORDS]) -> usize {
        let [a, b, c, d, e] = words;
        // SAFETY: these are the words that the method's caller has passed.
        let real = || unsafe { returned::call(self.real, result, [backend, a, b, c, d, e]) };
        // Some methods are made of others.
        if let Some(outer_call) = calls::current() {
            if self.may_be_inner {
                // SAFETY: this is a method of that class.
                unsafe { lazy::lift_timeout(backend, outer_call) };
            }
            return real();
        }
        let group = keeper::get().and_then(|_| groups::at(backend));
        let group = group.filter(|group| !(group.on_gpu && nccl::is_estimating()));
        // SAFETY: the parameters come from the method's mangled name.
        let arguments = unsafe { Arguments::new(&self.parameters, &words) };
        let call = group.and_then(|group| Some((group, arguments.read(self.op, group)?)));
        let Some((group, (route, signature))) = call else {
            return real();
        };
        calls::set_splits(arguments.splits(self.op, group));
        if let Err(Refused) = calls::enter(group, route, signature, true) {
            // An exception would leave NCCL's batch open for good, so that fails at its end.
            if !nccl::is_batching() {
                abi::torch::throw(failures::REFUSAL);
            }
            return real();
        }
        if let Some(active) = calls::current().filter(|_| self.op != Op::Send) {
            damage::note(active.handle, |add| arguments.storages(add));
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

/// False if some method has a form that is not known, so that calls would go unrecorded.
pub fn attach(imports: &[Import]) -> bool {
    let virtuals = imports.iter().filter(|import| import.in_virtual_table);
    let found = virtuals.filter_map(|import| Some((import, recognise(import.name)?)));
    let lazy = nccl2::Tables::find();
    let mut methods = Vec::new();
    for (import, (op, parameters)) in found {
        let outer = lazy.as_ref().and_then(|tables| tables.outer_slot(import));
        let slots = [(*import, outer.is_some())].into_iter().chain(outer.map(|slot| (slot, false)));
        for (slot, may_be_inner) in slots {
            let (Some(real), Some(parameters)) = (slot.target(), parameters.clone()) else {
                return false;
            };
            methods.push((slot, Method { real, op, parameters, may_be_inner }));
        }
    }
    methods.len() <= ENTRIES.len()
        && methods.into_iter().zip(ENTRIES.iter().zip(&HOOKED)).all(
            |((slot, method), (hook, place))| {
                // SAFETY: the hook passes every word on to the method.
                place.set(method).is_ok() && unsafe { slot.redirect(hook.address()) }
            },
        )
}

/// # Safety
/// `backend` must be the address of a live `c10d::Backend`.
pub unsafe fn is_hooked(backend: usize) -> bool {
    // SAFETY: the object begins with its virtual table, and more data follows that.
    let table = unsafe { &*(abi::virtual_table(backend) as *const [usize; TABLE_PREFIX]) };
    ENTRIES.iter().any(|hook| table.contains(&hook.address()))
}
