//! Hooks on torch's own C++: its backends' methods, and its waits in the store.

mod arguments;
mod backend;
mod lazy;
pub mod store;
pub mod symmetric;
mod teardown;

use crate::state::groups::Group;
use crate::sys::elf::Import;
use crate::sys::patch;

pub fn attach(imports: &[Import], known_version: bool) -> bool {
    let readable = arguments::prepare(known_version);
    patch::rebind(imports, &store::hooks());
    patch::rebind(imports, &symmetric::hooks());
    patch::rebind(imports, &teardown::hooks());
    readable && backend::attach(imports)
}

/// Watches the calls of the backend at `address` as the group's. False if its class has no hooks.
///
/// # Safety
/// `address` must be that of a live `c10d::Backend`.
pub unsafe fn watch(group: &'static Group, address: usize) -> bool {
    // SAFETY: the caller's promise.
    let hooked = unsafe { backend::is_hooked(address) };
    if hooked {
        group.register(address);
        // SAFETY: as above.
        unsafe { lazy::note_watched(address, group) };
    }
    tracing::debug!(group = group.id, hooked, "found a group's backend");
    hooked
}
