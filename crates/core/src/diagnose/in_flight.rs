//! An exception whose `finally` block or `__exit__` has made the call that went wrong.

use crate::cause::{Cause, Claim};
use crate::picture::Picture;
use crate::ranks::RankSet;

/// The exception that explains this claim, or else the claim.
pub fn first_cause(picture: &Picture, claim: Claim) -> Claim {
    let members = |spot: &crate::call::Spot| picture.group(spot.lane).map(|group| &group.members);
    // The ranks whose call may be the stray one, and all that have a part in the fault.
    let (suspects, involved): (RankSet, RankSet) = match &claim.cause {
        Cause::Mismatch { sides, .. } => (sides.ranks(), sides.ranks()),
        Cause::SplitsMismatch { spot, .. } => {
            (claim.culprits.clone(), members(spot).into_iter().collect())
        }
        Cause::Deadlock(steps) => {
            let waiting = steps.iter().map(|(_, waiting, _)| waiting);
            (waiting.clone().collect(), waiting.collect())
        }
        Cause::Timeout { waiting, late, .. } if waiting.is_subset(&picture.in_flight.ranks()) => {
            (waiting.clone(), waiting | late)
        }
        Cause::Left { waiting, .. } if waiting.is_subset(&picture.in_flight.ranks()) => {
            (waiting.clone(), waiting | &claim.culprits)
        }
        _ => return claim,
    };
    // Where all of them handle an exception together, that is how the script works.
    if involved.is_subset(&picture.in_flight.ranks()) {
        return claim;
    }
    match picture.in_flight.iter().find(|(_, ranks)| ranks.overlaps(&suspects)) {
        Some((raised, ranks)) => {
            Claim { culprits: ranks & &suspects, cause: Cause::Exception(raised.clone()) }
        }
        None => claim,
    }
}
