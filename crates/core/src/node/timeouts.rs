//! Timeouts that the script asked for. They are no fault unless their error goes uncaught.

use std::time::Duration;

use crate::protocol::view::{Stance, Wait};
use crate::types::call::{Call, GroupId};
use crate::types::cause::{Cause, Claim};
use crate::types::ranks::Rank;

/// In the error of a timeout, or of a call on the group that it has closed.
const TORCHS_WORDS: [&str; 3] = ["monitoredBarrier", "gloo/transport", "Application timeout"];

#[derive(Default)]
pub(super) struct OwnTimeouts {
    /// The worker holds this call's error back until the other ranks know of it.
    unannounced: Option<(Call, Duration)>,
    /// Who was late, the last time that one of this rank's groups was given up.
    latest: Option<Claim>,
}

impl OwnTimeouts {
    pub fn note(&mut self, call: Call, waited: Duration) {
        self.unannounced = Some((call, waited));
    }

    /// The other ranks now know that this group has timed out.
    pub fn note_announced(&mut self, group: GroupId) {
        self.unannounced.take_if(|(call, _)| call.position.channel.group == group);
    }

    pub fn blame(&mut self, claim: Claim) {
        self.latest = Some(claim);
    }

    pub fn draw(&self, me: Rank) -> Option<(Wait, Duration, Rank)> {
        let (Call { position, signature, .. }, waited) = self.unannounced?;
        let wait =
            Wait { position, signature, stance: Stance::Running, blocked: true, stalled: true };
        Some((wait, waited, me))
    }

    /// The timeout that this failure comes from, if it does.
    pub fn behind(&self, cause: &Cause) -> Option<Claim> {
        let Cause::Exception(raised) = cause else { return None };
        self.latest.clone().filter(|_| TORCHS_WORDS.iter().any(|words| raised.text.contains(words)))
    }
}
