//! Which commit is on disk, and which is on its way there.
//!
//! Rank 0 orders a save, and each keeper starts a saver. The save has succeeded when rank 0's
//! saver has, and has failed when any saver has. After a loss the lowest survivor orders one, and
//! the holders of the lost ranks' copies start those ranks' savers.

use std::time::Duration;

use crate::Time;
use crate::protocol::peer_message::{Message, SaveError, SaveOrder};
use crate::types::commit::{CommitId, Count, Resolution, Slot};
use crate::types::ranks::RankSet;
use crate::types::timers;

const MOST_RETRIES: u8 = 2;
/// Each further loss, or failure, begins the survivors' save again.
const MOST_SAVES_FOR_THE_LOST: u8 = 4;

enum Stage {
    Running,
    Failed(SaveError),
    Succeeded,
}

struct Save {
    order: SaveOrder,
    begun_at: Time,
    /// The slot that this rank's saver reads.
    slot: Option<Slot>,
    stage: Stage,
}

impl Save {
    fn is_running(&self) -> bool {
        matches!(self.stage, Stage::Running)
    }

    fn is_to_be_retried(&self) -> bool {
        let lost_saver = matches!(&self.stage, Stage::Failed(error) if error.lost_saver);
        lost_saver && self.order.retries < MOST_RETRIES
    }
}

pub struct EndedSave {
    pub took: Duration,
    /// The worker has waited for this save, and may now stop.
    pub releases_worker: bool,
}

#[derive(Default)]
pub struct Saves {
    latest: Option<Save>,
    saved: Option<CommitId>,
    /// The last commit is to be saved without a wait for the next.
    is_urgent: bool,
    /// The worker only hears that it is to stop once its commit is saved.
    holds_worker: bool,
    /// How many of the latest saves were for lost ranks.
    for_the_lost: u8,
}

impl Saves {
    /// The latest commit that this job has put on disk.
    pub fn saved(&self) -> Option<CommitId> {
        self.saved
    }

    pub fn slot(&self) -> Option<Slot> {
        self.latest.as_ref()?.slot
    }

    /// The commit that is being saved.
    pub fn under_way(&self) -> Option<CommitId> {
        self.running().map(|save| save.order.count.commit_id)
    }

    pub fn wants_retry(&self) -> bool {
        self.latest.as_ref().is_some_and(Save::is_to_be_retried)
    }

    pub fn has_timed_out(&self, now: Time) -> bool {
        self.running().is_some_and(|save| now >= save.begun_at + timers::SAVE_TIMEOUT)
    }

    /// The time since the latest save began, or else since the job did.
    pub fn age(&self, now: Time) -> Duration {
        now.saturating_sub(self.latest.as_ref().map_or(Time::ZERO, |save| save.begun_at))
    }

    fn running(&self) -> Option<&Save> {
        self.latest.as_ref().filter(|save| save.is_running())
    }

    pub fn is_urgent(&self) -> bool {
        self.is_urgent
    }

    pub fn set_urgent(&mut self, is_urgent: bool) {
        self.is_urgent = is_urgent;
    }

    pub fn set_holds_worker(&mut self, holds_worker: bool) {
        self.holds_worker = holds_worker;
    }

    /// On rank 0: the order for the next save.
    pub fn order(&mut self, count: Count) -> SaveOrder {
        let latest = self.latest.as_ref();
        let number = latest.map_or(0, |save| save.order.number + 1);
        let retried = latest.filter(|save| save.is_to_be_retried());
        let retries = retried.map_or(0, |save| save.order.retries + 1);
        self.is_urgent = false;
        SaveOrder { number, count, retries, lost: RankSet::default() }
    }

    /// The order for a save without the keepers of `lost`, unless that has had its turn.
    pub fn order_for_the_lost(&mut self, commit_id: CommitId, lost: &RankSet) -> Option<SaveOrder> {
        let has_had_its_turn = self.latest.as_ref().is_some_and(|save| {
            let is_same = save.order.count.commit_id == commit_id && !save.is_to_be_retried();
            save.order.lost == *lost && (save.is_running() || is_same)
        });
        let count = Count::on_hosts(commit_id, Resolution::Good);
        (!has_had_its_turn && self.for_the_lost < MOST_SAVES_FOR_THE_LOST)
            .then(|| SaveOrder { lost: lost.clone(), ..self.order(count) })
    }

    pub fn is_under_way_for(&self, lost: &RankSet) -> bool {
        self.running().is_some_and(|save| save.order.lost == *lost)
    }

    /// Says whether the order is news.
    pub fn begin(&mut self, now: Time, order: &SaveOrder) -> bool {
        let is_news = self.latest.as_ref().is_none_or(|save| save.order.number < order.number);
        if is_news {
            self.for_the_lost = if order.lost.is_empty() { 0 } else { self.for_the_lost + 1 };
            let order = order.clone();
            self.latest = Some(Save { order, begun_at: now, slot: None, stage: Stage::Running });
        }
        is_news
    }

    pub fn read_from(&mut self, slot: Option<Slot>) {
        self.latest.iter_mut().for_each(|save| save.slot = slot);
    }

    /// The number of the save that is running.
    pub fn number(&self) -> Option<u32> {
        self.running().map(|save| save.order.number)
    }

    /// `None` if that is no news.
    pub fn end(&mut self, now: Time, number: u32, error: Option<SaveError>) -> Option<EndedSave> {
        let save = self.latest.as_mut().filter(|save| save.order.number == number)?;
        save.stage = match (&save.stage, error) {
            (Stage::Running, Some(error)) => Stage::Failed(error),
            // A saver that is cut short can fail after rank 0 has published the save.
            (Stage::Running | Stage::Failed(_), None) => {
                self.saved = Some(save.order.count.commit_id);
                Stage::Succeeded
            }
            (Stage::Failed(_), Some(_)) | (Stage::Succeeded, _) => return None,
        };
        save.slot = None;
        let is_last = save.order.count.resolution == Resolution::Last && !save.is_to_be_retried();
        let releases_worker = is_last && std::mem::take(&mut self.holds_worker);
        Some(EndedSave { took: now.saturating_sub(save.begun_at), releases_worker })
    }

    /// What a neighbour may have missed while its link was down.
    pub fn news(&self) -> Option<Message> {
        let Save { order, stage, .. } = self.latest.as_ref()?;
        let ended = |error| Message::Saved { number: order.number, error };
        Some(match stage {
            Stage::Running => Message::Save(order.clone()),
            Stage::Failed(error) => ended(Some(error.clone())),
            Stage::Succeeded => ended(None),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAST: Count =
        Count::on_hosts(CommitId { round: 0, generation: 0, count: 1 }, Resolution::Last);

    fn begin(saves: &mut Saves) -> u32 {
        let order = saves.order(LAST);
        assert!(saves.begin(Time::ZERO, &order) && !saves.begin(Time::ZERO, &order));
        order.number
    }

    fn error(lost_saver: bool) -> Option<SaveError> {
        Some(SaveError { text: String::new(), lost_saver })
    }

    #[test]
    fn a_lost_saver_is_retried_twice_and_the_worker_is_held_until_then() {
        let mut saves = Saves::default();
        saves.set_holds_worker(true);
        for is_retried in [true, true, false] {
            let number = begin(&mut saves);
            let ended = saves.end(Time::ZERO, number, error(true)).unwrap();
            assert_eq!((saves.wants_retry(), ended.releases_worker), (is_retried, !is_retried));
        }
        assert_eq!(saves.saved(), None);
    }

    #[test]
    fn a_published_save_stands_whenever_a_failure_is_heard() {
        let mut saves = Saves::default();
        let number = begin(&mut saves);
        assert!(saves.end(Time::ZERO, number, error(false)).is_some());
        assert!(saves.end(Time::ZERO, number, None).is_some());
        assert!(saves.end(Time::ZERO, number, error(false)).is_none());
        assert_eq!((saves.saved(), saves.under_way()), (Some(LAST.commit_id), None));
    }
}
