//! The process as the system, the loader and the CUDA driver see it. Nothing here knows of a job.

#[macro_use]
pub mod patch;

pub mod abi;
pub mod cupti;
pub mod driver;
pub mod elf;
pub mod exported;
pub mod gpu_check;
pub mod health;
pub mod signals;
pub mod thread;
mod xids;
