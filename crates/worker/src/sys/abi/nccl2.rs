//! The NCCL backends of torch 2.15 and later: `nccl2`, and `nccl-lazy`, which wraps it.

use std::ffi::CStr;
use std::ops::Range;

use crate::sys::elf::{self, Import};

const LIBRARY: &CStr = c"libtorch_cuda.so";
const OUTER_TABLE: &CStr = c"_ZTVN4c10d5nccl220ProcessGroupNCCLLazyE";
const INNER_TABLE: &CStr = c"_ZTVN4c10d5nccl216ProcessGroupNCCLE";

late_bound! { LIBRARY;
    set_timeout(backend: usize, ms: i64) -> ()
        = "_ZN4c10d5nccl216ProcessGroupNCCL10setTimeoutENSt6chrono8durationIlSt5ratioILl1ELl1000EEEE";
}

/// `c10d::nccl2::ProcessGroupNCCL::handleWatchdogFailure(const std::string&)`.
pub const HANDLER: &str = "_ZN4c10d5nccl216ProcessGroupNCCL21handleWatchdogFailure\
                       ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE";
/// `c10d::nccl2::ProcessGroupNCCL::runAbortHooks()`. One hook dumps the flight recorder on the
/// watchdog's thread, which holds up `destroy_process_group()` and can crash the exit.
pub const ABORT_HOOKS: &str = "_ZN4c10d5nccl216ProcessGroupNCCL13runAbortHooksEv";

pub struct Tables {
    pub outer: Range<usize>,
    inner: Range<usize>,
}

impl Tables {
    /// `None` if this torch has no such backend, or the two tables are not alike.
    pub fn find() -> Option<Self> {
        let (outer, inner) =
            (elf::extent(LIBRARY, OUTER_TABLE)?, elf::extent(LIBRARY, INNER_TABLE)?);
        (outer.len() == inner.len()).then_some(Self { outer, inner })
    }

    /// The outer backend's slot for a method, if `import` is the inner one's.
    pub fn outer_slot(&self, import: &Import) -> Option<Import> {
        import.counterpart(&self.inner, self.outer.start)
    }
}
