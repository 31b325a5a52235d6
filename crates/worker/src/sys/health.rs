//! What NVML knows of a GPU, to tell a bug from bad hardware.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, EventSet, Nvml};
use tracing::debug;

use super::xids::{self, Ecc};
use super::{driver, thread};

/// How long the driver gets to report an Xid after the error.
const XID_DELAY_MS: u32 = 100;
const MOST_XIDS: usize = 16;
const TIMEOUT: Duration = Duration::from_millis(700);

/// NVML only reports the Xids that come after it was asked to, so a thread asks early and waits.
pub struct Health {
    uuid: Option<String>,
    ask: Sender<()>,
    answer: Receiver<String>,
}

impl Health {
    pub fn watch(device: c_int) -> Self {
        let ((ask, asked), (tell, answer)) = (mpsc::channel(), mpsc::channel());
        let uuid = driver::uuid(device);
        if let Some(uuid) = uuid.clone() {
            // `spawn` logs its own failure.
            _ = thread::spawn("rankwatch-nvml", move || {
                if examine(&uuid, &asked).is_none_or(|findings| tell.send(findings).is_err()) {
                    debug!(%uuid, "NVML gave no answer in time");
                }
            });
        }
        Self { uuid, ask, answer }
    }

    pub fn findings(self) -> Vec<String> {
        if self.ask.send(()).is_err() {
            debug!("no thread watches NVML");
        }
        let found = self.answer.recv_timeout(TIMEOUT);
        let found =
            found.unwrap_or_else(|_| "NVML gave no answer, so its health is unknown".to_owned());
        vec![format!("{}: {found}.", self.uuid.as_deref().unwrap_or("The GPU"))]
    }
}

pub(super) fn load_nvml() -> Result<Nvml, NvmlError> {
    Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init()
}

pub(super) fn uncorrected(device: &Device) -> Result<u64, NvmlError> {
    device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile)
}

pub(super) fn listen_for_xids<'a>(nvml: &'a Nvml, device: &Device<'a>) -> Option<EventSet<'a>> {
    device.register_events(EventTypes::CRITICAL_XID_ERROR, nvml.create_event_set().ok()?).ok()
}

/// Each Xid once, in the order of their coming.
pub(super) fn read_xids(events: &EventSet, wait_ms: u32, most: usize) -> Vec<u64> {
    let events = std::iter::from_fn(|| events.wait(wait_ms).ok()).take(most);
    let values = events.filter_map(|event| match event.event_data {
        Some(XidError::Value(xid)) => Some(xid),
        _ => None,
    });
    let mut seen = BTreeSet::new();
    values.filter(|xid| seen.insert(*xid)).collect()
}

fn examine(uuid: &str, asked: &Receiver<()>) -> Option<String> {
    let nvml = load_nvml().inspect_err(|error| debug!(%error, "cannot load NVML")).ok()?;
    let device = nvml.device_by_uuid(uuid).ok()?;
    let events = listen_for_xids(&nvml, &device);
    let before = uncorrected(&device).ok();
    // If the error came first, it is in that count already, and its Xid was missed.
    let in_time = asked.try_recv().is_err();
    // Shutting NVML down while the process exits is not safe.
    if in_time && asked.recv().is_err() {
        loop {
            std::thread::park();
        }
    }
    let xids = events
        .as_ref()
        .filter(|_| in_time)
        .map(|events| read_xids(events, XID_DELAY_MS, MOST_XIDS));
    let ecc = Ecc { before: before.filter(|_| in_time), now: uncorrected(&device).ok() };
    Some(xids::judge(xids.as_deref(), ecc))
}
