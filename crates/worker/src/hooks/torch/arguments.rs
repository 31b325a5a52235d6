//! Reads a call's signature out of the C++ arguments of a backend's method.
//!
//! In a torch that is newer than those that the tests have run on, the options are not read.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rankwatch_core::types::call::{Op, Route, Signature, Splits};

use crate::state::damage::ANYWHERE;
use crate::state::groups::Group;
use crate::sys::abi::methods::Parameter;
use crate::sys::abi::torch::{REDUCE_ROOT_OFFSET, REDUCTION_OFFSET, dtype_and_count, storage};
use crate::sys::abi::{self, POINTER_SIZE, VECTOR_SIZE, elements};

static OPTIONS_READABLE: AtomicBool = AtomicBool::new(false);

/// Says whether torch has the functions that this module calls.
pub fn prepare(known_version: bool) -> bool {
    OPTIONS_READABLE.store(known_version, Relaxed);
    abi::torch::is_present()
}

/// The arguments of one call. The mangled name of the method vouches for their types.
pub struct Arguments<'a> {
    parameters: &'a [Parameter],
    words: &'a [usize],
}

impl<'a> Arguments<'a> {
    /// # Safety
    /// `words` must be arguments of these kinds.
    pub unsafe fn new(parameters: &'a [Parameter], words: &'a [usize]) -> Self {
        Self { parameters, words }
    }

    /// Visits the address of each `at::Tensor` in an argument.
    fn each_tensor(&self, index: usize, mut visit: impl FnMut(usize)) {
        let word = self.words.get(index).copied().unwrap_or_default();
        // SAFETY: the kind of parameter says what the word points to.
        unsafe {
            match self.parameters.get(index) {
                Some(Parameter::Tensor) => visit(word),
                Some(Parameter::Tensors) => elements(word, POINTER_SIZE).for_each(visit),
                Some(Parameter::TensorLists) => elements(word, VECTOR_SIZE)
                    .flat_map(|list| elements(list, POINTER_SIZE))
                    .for_each(visit),
                _ => {}
            }
        }
    }

    /// The type of an argument's first tensor that has elements, and the elements of all.
    fn data(&self, index: usize) -> (Option<u8>, u64) {
        let (mut first, mut total) = (None, 0);
        self.each_tensor(index, |tensor| {
            // SAFETY: that is a tensor's address.
            let (dtype, count) = unsafe { dtype_and_count(tensor) };
            if total == 0 {
                first = Some(dtype);
            }
            total += count;
        });
        (first, total)
    }

    pub fn storages(&self, add: &mut dyn FnMut(Range<usize>)) {
        for index in 0..self.parameters.len() {
            // SAFETY: that is a tensor's address.
            self.each_tensor(index, |tensor| add(unsafe { storage(tensor) }.unwrap_or(ANYWHERE)));
        }
    }

    /// Visits the elements of each rank's part, in the output (0) or the input (1) of an
    /// `all_to_all`.
    fn each_part(&self, index: usize, ranks: usize, mut visit: impl FnMut(u64)) {
        let Some(sizes) = self.of_kind(Parameter::Sizes).nth(index) else {
            // SAFETY: that is a tensor's address.
            return self.each_tensor(index, |tensor| visit(unsafe { dtype_and_count(tensor) }.1));
        };
        // SAFETY: this is a vector of 64-bit sizes.
        let rows = || unsafe { elements(sizes, 8).map(|size| *(size as *const u64)) };
        let total = self.data(index).1;
        if rows().next().is_none() {
            (0..ranks).for_each(|_| visit(total / ranks as u64));
        }
        let row = total.checked_div(rows().fold(0, u64::wrapping_add)).unwrap_or(0);
        rows().for_each(|rows| visit(rows.wrapping_mul(row)));
    }

    pub fn splits(&self, op: Op, group: &Group) -> Splits {
        let mut sum = Splits::default();
        if op == Op::AllToAll {
            let (me, ranks) = (group.me, &group.ranks);
            let (mut senders, mut receivers) = (ranks.iter(), ranks.iter());
            self.each_part(0, ranks.len(), |size| {
                sum = sum
                    + senders
                        .next()
                        .map(|from| Splits::expected(*from, me, size))
                        .unwrap_or_default();
            });
            self.each_part(1, ranks.len(), |size| {
                sum = sum
                    + receivers.next().map(|to| Splits::sent(me, *to, size)).unwrap_or_default();
            });
        }
        sum
    }

    fn of_kind(&self, kind: Parameter) -> impl Iterator<Item = usize> {
        self.parameters
            .iter()
            .zip(self.words)
            .filter(move |(found, _)| **found == kind)
            .map(|(_, word)| *word)
    }

    fn option<T: Copy>(&self, offset: usize) -> Option<T> {
        let options =
            self.of_kind(Parameter::Options).next().filter(|_| OPTIONS_READABLE.load(Relaxed))?;
        // SAFETY: each caller names a field that the options of its operation have.
        Some(unsafe { *((options + offset) as *const T) })
    }

    /// The channel and the signature. `None` if torch is about to refuse the arguments.
    pub fn read(&self, op: Op, group: &Group) -> Option<(Route, Signature)> {
        // Ranks may bring uneven parts to a gather of all, but agree on the whole.
        let (dtype, count) = match op {
            Op::Barrier => (None, 0),
            Op::ReduceScatter | Op::Gather => self.data(1),
            Op::AllToAll => Some(self.data(1)).filter(|sent| sent.1 > 0).unwrap_or(self.data(0)),
            _ => self.data(0),
        };
        let root = match op {
            Op::Broadcast | Op::Gather | Op::Scatter => self.option(0),
            Op::Reduce => self.option(REDUCE_ROOT_OFFSET),
            _ => None,
        };
        let reduces = matches!(op, Op::AllReduce | Op::Reduce | Op::ReduceScatter);
        // SAFETY: these are vectors of 64-bit sizes.
        let even =
            self.of_kind(Parameter::Sizes).map(|sizes| unsafe { elements(sizes, 8) }.count()).max()
                == Some(0);
        let signature = Signature {
            op,
            dtype,
            count: dtype.map(|_| count).filter(|_| op != Op::AllToAll || even || count == 0),
            commits: None,
            root: root.and_then(|root| group.global_rank(root)),
            reduction: reduces.then(|| self.option(REDUCTION_OFFSET)).flatten(),
        };
        let mut ints = self.of_kind(Parameter::Int).map(|word| word as i32);
        let route = match (op, ints.next(), ints.next()) {
            (Op::Send | Op::Recv, Some(peer), Some(tag)) => {
                let (peer, tag) =
                    (group.global_rank(peer.into())?, if group.on_gpu { 0 } else { tag });
                let (from, to) = if op == Op::Send { (group.me, peer) } else { (peer, group.me) };
                Route::Pair { from, to, tag }
            }
            (Op::Recv, Some(tag), None) => Route::AnySource { to: group.me, tag },
            _ => Route::All,
        };
        Some((route, signature))
    }
}
