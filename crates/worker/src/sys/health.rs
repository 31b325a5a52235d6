//! What NVML knows of a GPU, to tell a bug from bad hardware.

use std::ffi::c_int;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper::enums::event::XidError;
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

fn uncorrected(device: &Device) -> Option<u64> {
    device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile).ok()
}

fn read_xids(events: &EventSet) -> Vec<u64> {
    let events = std::iter::from_fn(|| events.wait(XID_DELAY_MS).ok()).take(MOST_XIDS);
    let values = events.filter_map(|event| match event.event_data {
        Some(XidError::Value(xid)) => Some(xid),
        _ => None,
    });
    let mut xids: Vec<_> = values.collect();
    xids.dedup();
    xids
}

fn examine(uuid: &str, asked: &Receiver<()>) -> Option<String> {
    let nvml = Nvml::builder()
        .lib_path("libnvidia-ml.so.1".as_ref())
        .init()
        .inspect_err(|error| debug!(%error, "cannot load NVML"))
        .ok()?;
    let device = nvml.device_by_uuid(uuid).ok()?;
    let events = nvml.create_event_set().ok();
    let events =
        events.and_then(|set| device.register_events(EventTypes::CRITICAL_XID_ERROR, set).ok());
    let before = uncorrected(&device);
    // If the error came first, it is in that count already, and its Xid was missed.
    let in_time = asked.try_recv().is_err();
    // Shutting NVML down while the process exits is not safe.
    if in_time && asked.recv().is_err() {
        loop {
            std::thread::park();
        }
    }
    let xids = events.as_ref().filter(|_| in_time).map(read_xids);
    let ecc = Ecc { before: before.filter(|_| in_time), now: uncorrected(&device) };
    Some(xids::judge(xids.as_deref(), ecc))
}
