//! Keepers that died, and hosts that fell silent.

use crate::call::Route;
use crate::cause::{Cause, Claim};
use crate::duration::Limit;
use crate::picture::{Lost, Picture};
use crate::ranks::RankSet;

pub fn find(picture: &Picture, unreachable: Limit) -> Option<Claim> {
    let dead = picture.gone(Lost::Closed);
    if !dead.is_empty() {
        return Some(Claim { culprits: dead, cause: Cause::KeeperDied });
    }
    let limit = unreachable?;
    let mut silent = picture.gone(Lost::Silent);
    // A rank with which calls still finish is there, whatever has happened to the mesh.
    for (lane, _) in picture.lanes.iter().filter(|(_, it)| it.idle.is_some_and(|it| it < limit)) {
        silent = match (lane.route, picture.group(*lane)) {
            _ if silent.is_empty() => return None,
            (Route::All, Some(group)) => silent - &group.members,
            (Route::Pair { from, to, .. }, _) => silent - &RankSet::from_iter([from, to]),
            _ => silent,
        };
    }
    let given_up = !silent.is_subset(&picture.quiet);
    given_up.then_some(Claim { culprits: silent, cause: Cause::Unreachable(limit) })
}
