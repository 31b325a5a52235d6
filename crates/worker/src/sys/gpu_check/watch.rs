//! What NVML has recorded of a GPU since the job began to use it.

use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION;
use nvml_wrapper::{Device, EventSet};
use rankwatch_core::types::health::{Finding, Grade};

use crate::sys::health::{listen_for_xids, load_nvml, read_xids, uncorrected};
use crate::sys::xids::{self, Ecc};

/// A script's bug can give thousands of Xids, and a grave one may be behind them.
const MOST_EVENTS: usize = 100_000;

/// The values of `nvmlDeviceGpuRecoveryAction_t`.
const NO_ACTION: u64 = 0;
const RESET: u64 = 1;
const REBOOT: u64 = 2;
const DRAIN_PEER_TRAFFIC: u64 = 3;
const DRAIN_AND_RESET: u64 = 4;
const RESET_BUS: u64 = 5;

pub struct Watch {
    uuid: String,
    gpu: Result<Gpu, NvmlError>,
}

struct Gpu {
    device: Device<'static>,
    events: Option<EventSet<'static>>,
    /// These two are as they were at the start, or at the last check.
    ecc: Option<u64>,
    action: Option<u64>,
}

impl Watch {
    pub fn start(uuid: String) -> Self {
        let gpu = Gpu::open(&uuid);
        Self { uuid, gpu }
    }

    /// Judges what has happened since the start, or since the last check.
    pub fn check(&mut self) -> Finding {
        let (grade, text) = match &mut self.gpu {
            Ok(gpu) => gpu.check(),
            // Even "lost" proves nothing here, as a search by UUID fails if any GPU is lost.
            Err(error) => (Grade::Skipped, format!("NVML cannot tell its health: {error}")),
        };
        Finding::new(grade, format!("{}: {text}", self.uuid))
    }
}

impl Gpu {
    fn open(uuid: &str) -> Result<Self, NvmlError> {
        let nvml = &*Box::leak(Box::new(load_nvml()?));
        let device = nvml.device_by_uuid(uuid)?;
        let events = listen_for_xids(nvml, &device);
        let (ecc, action) = (uncorrected(&device).ok(), recovery_action(&device).ok());
        Ok(Self { device, events, ecc, action })
    }

    fn check(&mut self) -> (Grade, String) {
        // The worker has gone, so its Xids have come already.
        let xids = self.events.as_ref().map(|events| read_xids(events, 0, MOST_EVENTS));
        let (count, action) = (uncorrected(&self.device), recovery_action(&self.device));
        let ecc = Ecc { before: self.ecc, now: count.as_ref().ok().copied() };
        let (grade, text) = xids::grade(xids.as_deref(), ecc);
        let drivers_word = match (&count, &action) {
            (Err(NvmlError::GpuLost), _) | (_, Err(NvmlError::GpuLost)) => {
                Some((Grade::Failed, "it has fallen off the bus"))
            }
            (Err(NvmlError::ResetRequired), _) | (_, Err(NvmlError::ResetRequired)) => {
                judge_action(RESET, self.action)
            }
            (_, Ok(action)) => judge_action(*action, self.action),
            // Drivers before 570 name no action.
            (_, Err(_)) => None,
        };
        (self.ecc, self.action) = (ecc.now.or(self.ecc), action.ok());
        match drivers_word {
            Some((own, word)) if own > grade => {
                (own, format!("{word} ({})", xids::facts(xids.as_deref(), ecc)))
            }
            Some((_, word)) => (grade, format!("{word}; {text}")),
            None => (grade, text),
        }
    }
}

fn recovery_action(device: &Device) -> Result<u64, NvmlError> {
    let mut samples = device.field_values_for(&[FieldId(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)])?;
    match samples.pop().ok_or(NvmlError::NoData)??.value? {
        SampleValue::U32(action) => Ok(action.into()),
        SampleValue::U64(action) => Ok(action),
        SampleValue::I64(_) | SampleValue::F64(_) => Err(NvmlError::NotSupported),
    }
}

fn judge_action(action: u64, before: Option<u64>) -> Option<(Grade, &'static str)> {
    Some(match action {
        NO_ACTION => return None,
        RESET | RESET_BUS => (Grade::Failed, "the driver asks for a reset of the GPU"),
        REBOOT => (Grade::Failed, "the driver asks for a reboot of the host"),
        DRAIN_AND_RESET => {
            // Such a GPU works, with less memory. If the job began on it so, it is no news.
            let is_new = before.is_some_and(|before| before != action);
            let grade = if is_new { Grade::Failed } else { Grade::Warning };
            (grade, "the driver asks for the GPU to be drained and reset")
        }
        DRAIN_PEER_TRAFFIC => (Grade::Warning, "the driver asks for traffic between GPUs to end"),
        _ => (Grade::Warning, "the driver asks for a recovery action, which `nvidia-smi -q` shows"),
    })
}
