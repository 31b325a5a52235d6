//! Tells when the digests of a GPU's commits take so long that its steps wait for them.

use std::time::Duration;

use crate::Time;

const IN_A_ROW: u32 = 8;
/// Below this, the keeper's own wake-ups are most of the time.
const SHORTEST: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(super) struct DigestTimes {
    began_at: Option<Time>,
    took: Duration,
    slow: u32,
}

impl DigestTimes {
    /// The other half of the time between two commits is left for the copy to the host.
    pub fn begin(&mut self, now: Time) {
        let interval = self.began_at.replace(now).map(|last| now.saturating_sub(last));
        let took = std::mem::take(&mut self.took);
        let is_slow = interval.is_some_and(|interval| took > SHORTEST.max(interval / 2));
        self.slow = if is_slow { self.slow + 1 } else { 0 };
    }

    pub fn end(&mut self, now: Time) {
        self.took = self.began_at.map_or(Duration::ZERO, |began| now.saturating_sub(began));
    }

    pub fn are_too_long(&self) -> bool {
        self.slow >= IN_A_ROW
    }
}
