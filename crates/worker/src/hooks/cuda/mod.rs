//! Notices a dead CUDA context, and keeps torch from aborting the process over it.

mod assertion;
mod busy;
pub mod copy_thread;
mod cudart;
pub(crate) mod events;
pub mod launches;
mod load;
mod marks;
mod poller;

pub use busy::is_busy;
pub(crate) use cudart::{forgive, hooks};
pub use load::load;
pub(crate) use marks::{mark_end, mark_start};
pub use poller::check;

pub(crate) fn wind_down() {
    copy_thread::stop();
    events::stop();
    poller::stop();
}
