//! What the worker knows of its job: its groups, its calls, its commits and the latest fault.

pub mod calls;
pub mod checks;
pub mod commits;
pub mod damage;
pub(crate) mod failures;
pub mod fault;
pub mod gpu;
pub mod groups;
pub mod interpreter;
pub mod keeper;
pub mod lag;
pub mod order;
pub mod preemption;
pub mod state_dir;
pub mod threads;
pub mod unwatched;

/// A worker's state. Each part has its own locks, and lies in the module of its name.
///
/// It is a static because a hook is called with nothing but the arguments of the real function.
/// The flags of [`preemption`] stay apart, for its signal handlers.
pub(crate) struct Runtime {
    pub keeper: keeper::Link,
    groups: groups::Groups,
    fault: fault::Fault,
    failures: failures::Failures,
    commits: commits::Commits,
    lag: lag::Lag,
    damage: damage::Tracker,
    unwatched: unwatched::Unwatched,
    gpu: gpu::Gpu,
    state_dir: state_dir::StateDir,
    checks: checks::Checks,
    order: order::CommitOrder,
    threads: threads::Threads,
    calls: calls::Calls,
}

pub(crate) static RUNTIME: Runtime = Runtime {
    keeper: keeper::Link::new(),
    groups: groups::Groups::new(),
    fault: fault::Fault::new(),
    failures: failures::Failures::new(),
    commits: commits::Commits::new(),
    lag: lag::Lag::new(),
    damage: damage::Tracker::new(),
    unwatched: unwatched::Unwatched::new(),
    gpu: gpu::Gpu::new(),
    state_dir: state_dir::StateDir::new(),
    checks: checks::Checks::new(),
    order: order::CommitOrder::new(),
    threads: threads::Threads::new(),
    calls: calls::Calls::new(),
};
