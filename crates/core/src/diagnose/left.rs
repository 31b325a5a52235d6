//! Ranks that are gone while others need them, and backend errors that nothing else explains.

use crate::call::{Lane, Route};
use crate::cause::{Cause, Claim};
use crate::picture::{Lost, Picture, Stance, Trait, Wait};
use crate::ranks::{Cohorts, RankSet};

use super::arrival::{absent, is_numbered, is_on_gpu, partners, waits_in};

pub struct Departure {
    pub claim: Claim,
    /// Without counts, a call that ends during the survey looks the same as one never met.
    pub certain: bool,
}

/// Finds a wait that can never be met because of ranks in `exited`, or that destroyed the group.
pub fn find(picture: &Picture, exited: &RankSet) -> Option<Departure> {
    let exited = exited | &picture.gone(Lost::Goodbye);
    let live = &picture.covered - &exited;
    let stalled =
        picture.waits.iter().filter(|(wait, it)| wait.stalled && it.ranks.overlaps(&live));
    stalled.into_iter().find_map(|(wait, waiters)| {
        let group = picture.groups.get(&wait.spot.lane.group)?;
        let departed = &exited | &group.destroyed.ranks();
        let culprits = needed(picture, wait, &departed) - &waiters.ranks;
        if culprits.is_empty() {
            return None;
        }
        // On Gloo, a receive from any source meets a send and is not counted in its lane.
        let all_counted = wait.spot.lane.route == Route::All || is_on_gpu(picture, wait);
        let certain = wait.stance == Stance::Failed || (all_counted && is_numbered(picture, wait));
        // `finally: destroy_process_group()` runs before the exception can be seen as uncaught.
        let mut in_flight = group.destroyed.iter().filter(|(_, ranks)| ranks.overlaps(&culprits));
        if let Some((raised, ranks)) = in_flight.find_map(|(it, ranks)| Some((it.clone()?, ranks)))
        {
            let claim = Claim { culprits: ranks & &culprits, cause: Cause::Exception(raised) };
            return Some(Departure { claim, certain });
        }
        let mut counts = Cohorts::default();
        if let Some(lane) = picture.lanes.get(&wait.spot.lane) {
            counts = lane.issued.clone();
            counts.add(0, &((&culprits & &picture.covered) - &lane.issued.ranks()));
        }
        let cause = Cause::Left {
            destroyed: group.destroyed.ranks().overlaps(&culprits),
            call: picture.describe(wait.spot, wait.signature.op),
            waiting: waiting_in(picture, wait) & &live,
            counts,
        };
        Some(Departure { claim: Claim { culprits, cause }, certain })
    })
}

fn needed(picture: &Picture, wait: &Wait, departed: &RankSet) -> RankSet {
    let absent = absent(picture, wait);
    let gone = &absent & departed;
    match wait.spot.lane.route {
        // A rank can also leave too early from a call that it has made.
        _ if wait.stance == Stance::Failed && gone.is_empty() => partners(picture, wait) & departed,
        Route::AnySource { .. } if gone != absent && wait.stance != Stance::Failed => {
            RankSet::default()
        }
        _ => gone,
    }
}

/// Every rank that is in the same call as `wait`.
pub fn waiting_in(picture: &Picture, wait: &Wait) -> RankSet {
    let same = |other: &Wait| other.spot == wait.spot && other.signature.op == wait.signature.op;
    picture.waits.iter().filter(|(other, _)| same(other)).map(|(_, it)| &it.ranks).collect()
}

/// Whether a stalled call needs a rank whose exit status is about to be known.
pub fn needs_an_exiting_rank(picture: &Picture) -> bool {
    let exiting = picture.with(Trait::Exiting);
    let mut stalled = picture.waits.keys().filter(|wait| wait.stalled);
    !exiting.is_empty() && stalled.any(|wait| !needed(picture, wait, &exiting).is_empty())
}

/// Blames the backend for a call that failed.
pub fn backend_failure(picture: &Picture) -> Option<Claim> {
    let failed = || picture.waits.iter().filter(|(wait, _)| wait.stance == Stance::Failed);
    let (wait, waiters) = failed().next()?;
    let ends = partners(picture, wait) | &waiters.ranks;
    if let Some(cause) = crossed_connections(picture, wait, &waiters.ranks) {
        return Some(Claim { culprits: ends, cause });
    }
    Some(Claim {
        // In a larger group the error does not say which link broke.
        culprits: if ends.len() <= 2 { ends } else { RankSet::default() },
        cause: Cause::CommError {
            call: picture.describe(wait.spot, wait.signature.op),
            text: picture.backend_error.clone().unwrap_or_default(),
        },
    })
}

/// If both ends of a pair begin by sending, or by receiving, NCCL does not hang: it takes each
/// one's request to connect for the answer, and fails.
fn crossed_connections(picture: &Picture, wait: &Wait, ranks: &RankSet) -> Option<Cause> {
    let Route::Pair { from, to, tag } = wait.spot.lane.route else { return None };
    let lane = Lane { route: Route::Pair { from: to, to: from, tag }, ..wait.spot.lane };
    let is_first = |it: &Wait| it.spot.seq == 1 && it.signature.op == wait.signature.op;
    let (mirror, others) = waits_in(picture, lane).find(|(it, _)| is_first(it))?;
    let unmet = [wait, mirror].iter().all(|it| !absent(picture, it).is_empty());
    let step = |it: &Wait, ranks: &RankSet| {
        (picture.describe(it.spot, it.signature.op), ranks.clone(), partners(picture, it))
    };
    let crossed = is_on_gpu(picture, wait) && is_first(wait) && unmet;
    crossed.then(|| Cause::Deadlock(vec![step(wait, ranks), step(mirror, &others.ranks)]))
}
