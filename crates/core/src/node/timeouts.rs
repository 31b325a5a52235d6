//! Timeouts that the script asked for. They are no fault unless their error goes uncaught.

use std::time::Duration;

use crate::protocol::view::{Stance, Wait};
use crate::protocol::worker_message::ToWorker;
use crate::types::call::{Call, Channel, GroupId, Route};
use crate::types::cause::{Cause, Claim};
use crate::types::ranks::Rank;

use super::Node;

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

impl Node {
    pub(super) fn give_up(&mut self, group: GroupId, claim: Claim) {
        let timeouts = &mut self.attempt.worker.own_timeouts;
        timeouts.unannounced.take_if(|(call, _)| call.position.channel.group == group);
        let channel = Channel { group, route: Route::All };
        if self.journal.group(channel).is_some() {
            timeouts.latest = Some(claim);
            self.journal.give_up(group);
            self.attempt.worker.backend_error.take_if(|_| self.journal.failed().is_none());
            self.tell(ToWorker::GivenUp(group));
        }
    }
}
