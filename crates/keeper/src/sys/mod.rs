//! What the keeper asks of Linux. Nothing here knows about jobs or workers.

pub mod children;
pub mod clock;
pub mod digests;
pub mod liveness;
pub mod memory;
pub mod or_log;
pub mod outbox;
pub mod pidfd;
pub mod pool_socket;
pub mod procfs;
pub mod same_user;
pub mod signals;
