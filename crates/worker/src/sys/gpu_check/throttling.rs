//! Whether NVML says that a GPU's clock is held down.

use std::time::Duration;

use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::Clock;
use nvml_wrapper::error::NvmlError;
use rankwatch_core::types::health::{Finding, Grade};

use crate::sys::health::load_nvml;

/// A GPU is throttled only in parts of a step.
const READINGS: u32 = 10;
const PAUSE: Duration = Duration::from_millis(20);

const REASONS: [(ThrottleReasons, &str); 5] = [
    (ThrottleReasons::SW_THERMAL_SLOWDOWN.union(ThrottleReasons::HW_THERMAL_SLOWDOWN), "heat"),
    (ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN, "the power brake"),
    (ThrottleReasons::HW_SLOWDOWN, "a hardware slowdown"),
    (ThrottleReasons::SW_POWER_CAP, "its power cap"),
    (ThrottleReasons::APPLICATIONS_CLOCKS_SETTING, "its clock setting"),
];

/// It fails if it is. That is said of a straggler, and makes no host unhealthy.
pub fn throttling(uuid: &str) -> Finding {
    match read(uuid) {
        Ok(Some(text)) => Finding::new(Grade::Failed, format!("{uuid} {text}")),
        Ok(None) => Finding::new(Grade::Passed, format!("{uuid} is not throttled")),
        Err(error) => Finding::new(Grade::Skipped, format!("NVML cannot tell: {error}")),
    }
}

fn read(uuid: &str) -> Result<Option<String>, NvmlError> {
    let nvml = load_nvml()?;
    let device = nvml.device_by_uuid(uuid)?;
    let (mut reasons, mut clocks) = (ThrottleReasons::empty(), Vec::new());
    for _ in 0..READINGS {
        let now = device.current_throttle_reasons()?;
        if REASONS.iter().any(|(reason, _)| now.intersects(*reason)) {
            reasons |= now;
            clocks.extend(device.clock_info(Clock::SM));
        }
        std::thread::sleep(PAUSE);
    }
    let found = REASONS.iter().filter(|(reason, _)| reasons.intersects(*reason));
    let names: Vec<_> = found.map(|(_, name)| *name).collect();
    let clock = clocks.into_iter().min().zip(device.max_clock_info(Clock::SM).ok());
    let clock = clock.map(|(now, most)| format!(", to {now} of {most} MHz")).unwrap_or_default();
    Ok((!names.is_empty()).then(|| format!("is throttled by {}{clock}", names.join(" and "))))
}
