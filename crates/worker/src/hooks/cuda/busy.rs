//! Whether the script's GPUs are at work, which shows in nothing that `/proc` counts.

use std::sync::LazyLock;

use nvml_wrapper::Nvml;

use crate::state::gpu;
use crate::sys::driver;

/// Never dropped, since shutting NVML down while the process exits is not safe.
static NVML: LazyLock<Option<Nvml>> = LazyLock::new(|| {
    Nvml::builder()
        .lib_path("libnvidia-ml.so.1".as_ref())
        .init()
        .inspect_err(|error| tracing::debug!(%error, "cannot load NVML"))
        .ok()
});

/// Another process's work on the same GPU counts too.
pub fn is_busy() -> bool {
    let percent = |device| {
        let device = NVML.as_ref()?.device_by_uuid(driver::uuid(device)?).ok()?;
        Some(device.utilization_rates().ok()?.gpu)
    };
    gpu::is_in_use() && driver::active_devices().into_iter().any(|gpu| percent(gpu) > Some(0))
}
