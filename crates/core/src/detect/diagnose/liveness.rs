//! Keepers that died, and hosts that fell silent.

use crate::protocol::view::{JobView, Lost};
use crate::types::call::Route;
use crate::types::cause::{Cause, Claim};
use crate::types::duration::Limit;
use crate::types::ranks::RankSet;

pub fn find(view: &JobView, unreachable: Limit) -> Option<Claim> {
    let dead = view.gone(Lost::Closed);
    if !dead.is_empty() {
        return Some(Claim { culprits: dead, cause: Cause::KeeperDied });
    }
    let limit = unreachable?;
    let mut silent = view.gone(Lost::Silent);
    // A rank with which calls still finish is there, whatever has happened to the links.
    for (channel, _) in
        view.channels.iter().filter(|(_, seen)| seen.idle.is_some_and(|idle| idle < limit))
    {
        silent = match (channel.route, view.group(*channel)) {
            _ if silent.is_empty() => return None,
            (Route::All, Some(group)) => silent - &group.members,
            (Route::Pair { from, to, .. }, _) => silent - &RankSet::from_iter([from, to]),
            _ => silent,
        };
    }
    let given_up = !silent.is_subset(&view.quiet);
    given_up.then_some(Claim { culprits: silent, cause: Cause::Unreachable(limit) })
}
