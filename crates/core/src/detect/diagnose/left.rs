//! Ranks that are gone while others need them, and backend errors that nothing else explains.

use crate::protocol::view::{JobView, Lost, Stance, Trait, Wait};
use crate::types::call::{Channel, Route};
use crate::types::cause::{Cause, Claim};
use crate::types::ranks::{Cohorts, RankSet};

use super::arrival::{absent, is_numbered, is_on_gpu, partners, waits_in};

pub struct Departure {
    pub claim: Claim,
    /// Without counts, a call that ends during the query looks the same as one never met.
    pub certain: bool,
}

/// Finds a wait that can never be met because of ranks in `exited`, or that destroyed the group.
pub fn find(view: &JobView, exited: &RankSet) -> Option<Departure> {
    let exited = exited | &view.gone(Lost::Goodbye);
    let live = &view.covered - &exited;
    let stalled =
        view.waits.iter().filter(|(wait, waiters)| wait.stalled && waiters.ranks.overlaps(&live));
    stalled.into_iter().find_map(|(wait, waiters)| {
        let group = view.groups.get(&wait.position.channel.group)?;
        let departed = &exited | &group.destroyed.ranks();
        let culprits = needed(view, wait, &departed) - &waiters.ranks;
        if culprits.is_empty() {
            return None;
        }
        // On Gloo, a receive from any source meets a send and is not counted in its channel.
        let all_counted = wait.position.channel.route == Route::All || is_on_gpu(view, wait);
        let certain = wait.stance == Stance::Failed || (all_counted && is_numbered(view, wait));
        // `finally: destroy_process_group()` runs before the exception can be seen as uncaught.
        let mut in_flight = group.destroyed.iter().filter(|(_, ranks)| ranks.overlaps(&culprits));
        if let Some((raised, ranks)) =
            in_flight.find_map(|(raised, ranks)| Some((raised.clone()?, ranks)))
        {
            let claim = Claim { culprits: ranks & &culprits, cause: Cause::Exception(raised) };
            return Some(Departure { claim, certain });
        }
        let mut counts = Cohorts::default();
        if let Some(channel) = view.channels.get(&wait.position.channel) {
            counts = channel.issued.clone();
            counts.add(0, &((&culprits & &view.covered) - &channel.issued.ranks()));
        }
        let cause = Cause::Left {
            destroyed: group.destroyed.ranks().overlaps(&culprits),
            call: view.describe(wait.position, wait.signature.op),
            waiting: waiting_in(view, wait) & &live,
            counts,
        };
        Some(Departure { claim: Claim { culprits, cause }, certain })
    })
}

fn needed(view: &JobView, wait: &Wait, departed: &RankSet) -> RankSet {
    let absent = absent(view, wait);
    let gone = &absent & departed;
    match wait.position.channel.route {
        // A rank can also leave too early from a call that it has made.
        _ if wait.stance == Stance::Failed && gone.is_empty() => partners(view, wait) & departed,
        Route::AnySource { .. } if gone != absent && wait.stance != Stance::Failed => {
            RankSet::default()
        }
        _ => gone,
    }
}

/// Every rank that is in the same call as `wait`.
pub fn waiting_in(view: &JobView, wait: &Wait) -> RankSet {
    let same =
        |other: &Wait| other.position == wait.position && other.signature.op == wait.signature.op;
    view.waits.iter().filter(|(other, _)| same(other)).map(|(_, waiters)| &waiters.ranks).collect()
}

/// Whether a stalled call needs a rank whose exit status is about to be known.
pub fn needs_an_exiting_rank(view: &JobView) -> bool {
    let exiting = view.with(Trait::Exiting);
    let mut stalled = view.waits.keys().filter(|wait| wait.stalled);
    !exiting.is_empty() && stalled.any(|wait| !needed(view, wait, &exiting).is_empty())
}

/// Blames the backend for a call that failed.
pub fn backend_failure(view: &JobView) -> Option<Claim> {
    let failed = || view.waits.iter().filter(|(wait, _)| wait.stance == Stance::Failed);
    let (wait, waiters) = failed().next()?;
    let ends = partners(view, wait) | &waiters.ranks;
    if let Some(cause) = crossed_connections(view, wait, &waiters.ranks) {
        return Some(Claim { culprits: ends, cause });
    }
    Some(Claim {
        // In a larger group the error does not say which link broke.
        culprits: if ends.len() <= 2 { ends } else { RankSet::default() },
        cause: Cause::CommError {
            call: view.describe(wait.position, wait.signature.op),
            text: view.backend_error.clone().unwrap_or_default(),
        },
    })
}

/// If both ends of a pair begin by sending, or by receiving, NCCL does not hang: it takes each
/// one's request to connect for the answer, and fails.
fn crossed_connections(view: &JobView, wait: &Wait, ranks: &RankSet) -> Option<Cause> {
    let Route::Pair { from, to, tag } = wait.position.channel.route else { return None };
    let channel =
        Channel { route: Route::Pair { from: to, to: from, tag }, ..wait.position.channel };
    let is_first = |one: &Wait| one.position.seq == 1 && one.signature.op == wait.signature.op;
    let (mirror, others) = waits_in(view, channel).find(|(one, _)| is_first(one))?;
    let unmet = [wait, mirror].iter().all(|one| !absent(view, one).is_empty());
    let step = |one: &Wait, ranks: &RankSet| {
        (view.describe(one.position, one.signature.op), ranks.clone(), partners(view, one))
    };
    let crossed = is_on_gpu(view, wait) && is_first(wait) && unmet;
    crossed.then(|| Cause::Deadlock(vec![step(wait, ranks), step(mirror, &others.ranks)]))
}
