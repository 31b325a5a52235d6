//! Keeps the threads that copy commits out of the driver, once the process exits.

use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::{RwLock, RwLockReadGuard};
use tracing::debug;

/// How long the exit waits for them to get out.
const TIMEOUT: Duration = Duration::from_millis(500);

static IS_STOPPING: AtomicBool = AtomicBool::new(false);
static IN_DRIVER: RwLock<()> = RwLock::new(());

pub(super) fn unless_exiting() -> io::Result<()> {
    if IS_STOPPING.load(SeqCst) { Err(ErrorKind::Interrupted.into()) } else { Ok(()) }
}

pub(super) fn enter_driver() -> io::Result<RwLockReadGuard<'static, ()>> {
    let inside = IN_DRIVER.read();
    unless_exiting().map(|()| inside)
}

/// For what calls the driver as it is dropped.
pub(super) fn drop_unless_exiting<T>(value: T) {
    match enter_driver() {
        Ok(_inside) => drop(value),
        Err(_) => std::mem::forget(value),
    }
}

pub(in crate::hooks::cuda) fn stop() {
    IS_STOPPING.store(true, SeqCst);
    if IN_DRIVER.try_write_for(TIMEOUT).is_none() {
        debug!("a copy thread is still in the driver at the exit");
    }
}
