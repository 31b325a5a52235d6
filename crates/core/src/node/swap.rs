//! Has a host swap places with another, to see whether a fault follows the GPU or the data.

use crate::protocol::replay::{Occurrence, Progress};
use crate::protocol::view::JobView;
use crate::recovery::{MOST_OCCURRENCES, Replays};
use crate::types::incident::Incident;
use crate::types::ranks::RankSet;

use super::Node;

impl Node {
    /// The ranks that are to make their next replay on another host, if any.
    pub(super) fn suspects(&self, view: &JobView) -> Option<RankSet> {
        let replays = &self.restarts.replays;
        let whole = view.commits.newest_whole(self.world_size);
        let is_possible = self.may_regroup(view)
            && self.has_restarts_left()
            && !self.restarts_on_request()
            && self.holder().is_some()
            && whole.is_some()
            && whole == self.commits.newest_id()
            && replays.finding()?.times < MOST_OCCURRENCES;
        replays.suspect().filter(|_| is_possible).map(|incident| incident.culprits.clone())
    }

    /// For the keeper that this process becomes after the swap.
    pub fn replays_after_a_swap(&self) -> Replays {
        self.restarts.replays.after_a_swap(self.commits.counted())
    }

    /// Before the first worker starts. At another world size, no step is the same.
    pub fn resume_replays(&mut self, replays: Replays) {
        if replays.swapped().is_some_and(|(incident, _)| incident.world_size == self.world_size) {
            self.restarts.replays = replays;
        }
    }

    /// This rank, if it has begun a call beyond the place at which it failed before the swap.
    pub(super) fn cleared(&self, begun: Progress) -> RankSet {
        match self.restarts.replays.swapped() {
            Some((incident, failed_at)) if begun.furthest() > failed_at.furthest() => {
                &incident.culprits & &RankSet::one(self.rank)
            }
            _ => RankSet::default(),
        }
    }

    /// On the leader. Notes what the swap has shown, and returns a host that is proven bad and why.
    pub(super) fn judge_the_swap(
        &self,
        view: &JobView,
        occurrence: &Occurrence,
        incident: &mut Incident,
    ) -> Option<(String, String)> {
        let before = self.restarts.replays.before_the_swap(occurrence)?;
        let (moved, host) = (&before.culprits, before.culprit_hosts.first()?);
        if incident.culprits == *moved && !incident.culprit_hosts.contains(host) {
            let detail = format!("It has followed {moved} from {host} to another host.");
            incident.details.insert(0, detail);
        }
        if incident.culprit_hosts != before.culprit_hosts || incident.culprits.overlaps(moved) {
            return None;
        }
        let stayed = format!("stayed on {host} when {moved} moved to another host");
        // Where all ranks have one bug, the quickest host fails first and cuts the others short.
        // A NaN cuts nobody short, since it is found at the step's end.
        let is_proven = self.covers_all(view)
            && (incident.kind == "non_finite" || moved.is_subset(&view.replay.cleared));
        if !is_proven {
            let detail = format!("It has {stayed}, but the step had not come that far there.");
            incident.details.insert(0, detail);
            return None;
        }
        incident.details.insert(0, format!("It has {stayed}."));
        Some((host.clone(), format!("a {} has {stayed}", incident.kind)))
    }
}
