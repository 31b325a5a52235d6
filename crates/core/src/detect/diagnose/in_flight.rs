//! An exception whose `finally` block or `__exit__` has made the call that went wrong.

use crate::protocol::view::JobView;
use crate::types::cause::{Cause, Claim};
use crate::types::ranks::RankSet;

/// The exception that explains this claim, or else the claim.
pub fn first_cause(view: &JobView, claim: Claim) -> Claim {
    let members = |position: &crate::types::call::CallPosition| {
        view.group(position.channel).map(|group| &group.members)
    };
    // The ranks whose call may be the stray one, and all that have a part in the fault.
    let (suspects, involved): (RankSet, RankSet) = match &claim.cause {
        Cause::Mismatch { sides, .. } => (sides.ranks(), sides.ranks()),
        Cause::SplitsMismatch { position, .. } => {
            (claim.culprits.clone(), members(position).into_iter().collect())
        }
        Cause::Deadlock(steps) => {
            let waiting = steps.iter().map(|(_, waiting, _)| waiting);
            (waiting.clone().collect(), waiting.collect())
        }
        Cause::Timeout { waiting, late, .. } if waiting.is_subset(&view.in_flight.ranks()) => {
            (waiting.clone(), waiting | late)
        }
        Cause::Left { waiting, .. } if waiting.is_subset(&view.in_flight.ranks()) => {
            (waiting.clone(), waiting | &claim.culprits)
        }
        _ => return claim,
    };
    // Where all of them handle an exception together, that is how the script works.
    if involved.is_subset(&view.in_flight.ranks()) {
        return claim;
    }
    match view.in_flight.iter().find(|(_, ranks)| ranks.overlaps(&suspects)) {
        Some((raised, ranks)) => {
            Claim { culprits: ranks & &suspects, cause: Cause::Exception(raised.clone()) }
        }
        None => claim,
    }
}
