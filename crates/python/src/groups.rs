//! Process groups, and joining the job.

use std::time::Duration;

use pyo3::prelude::*;
use rankwatch_core::protocol::worker_message::FromWorker;
use rankwatch_core::types::call::{Op, Route, Signature};
use rankwatch_core::types::ranks::Rank;
use rankwatch_worker::{calls, groups, keeper, pybind_object, unwatched};

use crate::faults::{PyRaised, raised};

#[pyfunction]
fn join(
    py: Python<'_>,
    rank: Rank,
    world_size: u32,
    store_host: Option<String>,
) -> keeper::Endpoint {
    py.detach(|| keeper::join(rank, world_size, store_host)).unwrap_or_default()
}

#[pyfunction]
fn pass_endpoints(endpoints: Vec<Vec<u8>>) {
    keeper::tell(&FromWorker::Endpoints(endpoints));
}

#[pyfunction]
fn take_wanted_endpoints() -> Vec<Rank> {
    keeper::take_wanted_endpoints()
}

#[pyfunction]
fn await_links(py: Python<'_>, seconds: f64) -> bool {
    py.detach(|| keeper::await_links(Duration::from_secs_f64(seconds)))
}

#[pyfunction]
fn generation() -> u32 {
    groups::generation()
}

#[pyfunction]
fn has_open_gpu_calls() -> bool {
    calls::oldest_on_gpu().is_some() || unwatched::is_any_open()
}

#[pyclass(frozen, module = "rankwatch._native")]
pub struct Group(&'static groups::Group);

#[pymethods]
impl Group {
    #[new]
    fn new(
        id: u64,
        name: String,
        ranks: Vec<Rank>,
        me: Rank,
        on_gpu: bool,
        timeout: Duration,
        generation: u32,
    ) -> Self {
        Self(groups::Group::new(id, name, (ranks, me), on_gpu, timeout, generation))
    }

    /// `backend` must be a pybind11 object of a subclass of `c10d::Backend`.
    fn watch(&self, backend: &Bound<'_, PyAny>) -> bool {
        // SAFETY: the caller has checked the class.
        unsafe {
            rankwatch_worker::watch_backend(self.0, pybind_object(backend.as_ptr().add(1).cast()))
        }
    }

    /// Records that this thread is forming the group. False if it is cancelled.
    fn begin_forming(&self, is_default: bool, is_timed_by_keeper: bool) -> bool {
        let op = if is_default { Op::InitProcessGroup } else { Op::NewGroup };
        calls::set_site(0);
        let entered = calls::enter(self.0, Route::All, Signature::bare(op), true).is_ok();
        if !is_timed_by_keeper {
            calls::leave_timeout_to_torch();
        }
        entered
    }

    fn end_forming(&self, formed: bool) {
        calls::leave(formed);
    }

    fn set_timeout(&self, timeout: Duration) {
        self.0.set_timeout(timeout);
    }

    fn leave_receives_to_torch(&self, leaves: bool) {
        self.0.leave_receives_to_torch(leaves);
    }

    fn extend_timeout(&self, by: Duration) {
        self.0.extend_timeout(by);
    }

    fn announce_destroy(&self, in_flight: Option<PyRaised>) {
        self.0.announce_destroy(in_flight.map(raised));
    }

    fn forget(&self) {
        self.0.forget();
    }
}

export!(
    functions: [join, pass_endpoints, take_wanted_endpoints, await_links, generation, has_open_gpu_calls],
    classes: [Group],
);
