//! The thread that keeps the heartbeat going and takes the keeper's orders.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nix::sys::signal::{Signal, raise};
use parking_lot::{Mutex, RwLock};
use rankwatch_core::protocol::wire::Decoder;
use rankwatch_core::protocol::worker_message::{DUMP_SIGNAL, ToWorker};
use rankwatch_core::types::commit::Resolution;
use rankwatch_core::types::config::Policy;
use rankwatch_ring::Ring;
use tracing::{debug, warn};

use super::{cancel, stuck};
use crate::state::RUNTIME;
use crate::state::interpreter::{GilTask, Interpreter};
use crate::state::keeper::Connection;
use crate::state::{checks, commits, failures, fault, gpu, lag, preemption, state_dir, threads};
use crate::sys::{signals, thread};

const HEARTBEAT: Duration = Duration::from_millis(100);
/// How often an exception that could not be raised yet is tried again.
const RETRY: Duration = Duration::from_millis(5);
/// How long a worker whose keeper has died waits to be killed together with its descendants.
const ORPHANED: Duration = Duration::from_secs(1);

struct Orders {
    socket: UnixStream,
    decoder: Decoder,
}

impl Orders {
    /// `None` if nothing comes in time.
    fn next(&mut self, timeout: Option<Duration>) -> io::Result<Option<ToWorker>> {
        let mut buffer = [0; 4096];
        loop {
            if let Some(order) = self.decoder.take().map_err(io::Error::other)? {
                return Ok(Some(order));
            }
            self.socket.set_read_timeout(timeout)?;
            match self.socket.read(&mut buffer) {
                Ok(0) => return Err(io::Error::other("the keeper has gone")),
                Ok(read) => self.decoder.feed(&buffer[..read]),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error),
            }
        }
    }
}

/// Connects this process to its keeper. Called once.
///
/// `signalled` says that this is the main thread, and that it handles the interrupt signal.
pub fn start(
    socket: UnixStream,
    ring: &File,
    signalled: bool,
    python: &'static dyn Interpreter,
) -> io::Result<&'static Connection> {
    let mut orders = Orders { socket: socket.try_clone()?, decoder: Decoder::default() };
    let Some(ToWorker::Welcome(worker_config)) = orders.next(None)? else {
        return Err(io::Error::other("the keeper is of another version of rankwatch"));
    };
    let ring = Ring::open(ring)?;
    // `faulthandler` puts this back as Python shuts down, when the keeper may still ask.
    signals::disarm(DUMP_SIGNAL);
    if signalled {
        threads::adopt_main();
    }
    ring.issuer.store(thread::current(), Relaxed);
    commits::settle(Resolution::Void, worker_config.next);
    lag::begin(worker_config.resume);
    let keeper = RUNTIME.keeper.connection.get_or_init(|| Connection {
        ring,
        python,
        socket: Mutex::new(socket),
        policy: RwLock::new(worker_config.policy),
        worker_config,
        later_config: Default::default(),
        endpoint: Default::default(),
        wanted_endpoints: Default::default(),
        is_linked: Default::default(),
        are_copies_wanted: Default::default(),
        slots_in_use: Default::default(),
    });
    extern "C" fn forked() {
        RUNTIME.keeper.forked.store(true, Relaxed);
    }
    // SAFETY: the handler only sets a flag.
    unsafe { libc::pthread_atfork(None, None, Some(forked)) };
    thread::spawn("rankwatch", move || watch(keeper, orders))?;
    debug!(policy = keeper.worker_config.policy.name(), "connected to the keeper");
    Ok(keeper)
}

fn watch(keeper: &'static Connection, mut orders: Orders) {
    if let Err(error) = keeper.ring.hold_life() {
        warn!(%error, "cannot take the life lock, so the keeper will hear of a death late");
    }
    loop {
        keeper.ring.beat();
        preemption::poll();
        stuck::poll(keeper);
        let owed = !fault::owed().is_empty();
        match orders.next(Some(if owed { RETRY } else { HEARTBEAT })) {
            Ok(Some(order)) => obey(keeper, order),
            Ok(None) if owed => keeper.python.post(GilTask::Deliver),
            Ok(None) => {}
            Err(error) => {
                warn!(%error, "lost the keeper");
                break;
            }
        }
    }
    if keeper.worker_config.sidecar {
        return go_on_alone(keeper);
    }
    std::thread::sleep(ORPHANED);
    if let Err(error) = raise(Signal::SIGKILL) {
        warn!(%error, "cannot end this worker");
    }
}

fn go_on_alone(keeper: &Connection) {
    obey(keeper, ToWorker::Policy(Policy::Observe));
    obey(keeper, ToWorker::Endpoint { endpoint: None, neighbours: Vec::new() });
    preemption::IS_FUTILE.store(true, Relaxed);
    commits::pause();
    state_dir::lose_keeper();
    let warning = "rankwatch: warning: this rank's keeper has died, so the rank runs as on stock \
                   PyTorch, and makes no more commits\n";
    thread::print_warning(warning);
}

fn obey(keeper: &Connection, order: ToWorker) {
    match order {
        ToWorker::Welcome(config) => {
            commits::settle(Resolution::Void, config.next);
            lag::begin(config.resume);
            *keeper.later_config.0.lock() = Some(config);
            keeper.later_config.1.notify_all();
        }
        ToWorker::Policy(policy) => {
            if std::mem::replace(&mut *keeper.policy.write(), policy) != policy {
                keeper.python.post(GilTask::Timeouts);
            }
        }
        ToWorker::Endpoint { endpoint, neighbours } => {
            *keeper.endpoint.0.lock() = Some((endpoint, neighbours));
            keeper.endpoint.1.notify_all();
        }
        ToWorker::LookUp(rank) => {
            keeper.wanted_endpoints.lock().insert(rank);
            keeper.python.post(GilTask::Endpoints);
        }
        ToWorker::Linked => {
            *keeper.is_linked.0.lock() = true;
            keeper.is_linked.1.notify_all();
        }
        ToWorker::CopiesWanted => keeper.are_copies_wanted.store(true, Relaxed),
        ToWorker::SlotsInUse(slots) => {
            *keeper.slots_in_use.0.lock() = Some(slots);
            keeper.slots_in_use.1.notify_all();
        }
        ToWorker::Fault(info) => cancel::arm(keeper, info),
        ToWorker::Settled { number, clean } => fault::settle(keeper, number, clean, gpu::is_dead),
        ToWorker::Checked { request, call_id } => checks::answer(request, call_id),
        ToWorker::GivenUp(group) => failures::give_up(group),
        ToWorker::Abandon => cancel::abandon(keeper),
        ToWorker::Look => keeper.python.post(GilTask::Look),
        ToWorker::Counted { resolution, next } => commits::settle(resolution, next),
        ToWorker::Lag { is_on, on_gpu, next } => {
            commits::set_free_slot(next);
            lag::hear(is_on, on_gpu);
        }
        ToWorker::Offload { commit_id, source, target } => {
            lag::order(lag::Offload { commit_id, source, target });
        }
        ToWorker::CommitsPaused => commits::pause(),
        ToWorker::GoOn => commits::go_on(),
        ToWorker::Preempt => preemption::request(),
        ToWorker::Grow => preemption::stop_to_grow(),
        ToWorker::Restart(number) => preemption::want_restart(number),
        ToWorker::Profile => keeper.python.post(GilTask::Profile),
        ToWorker::StateDir(answer) => state_dir::hear_turn(answer),
        ToWorker::MayExit { saved } => state_dir::hear_last_save(saved),
    }
}
