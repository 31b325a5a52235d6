//! Taps on torch's own C++: its backends' methods, and its waits in the store.

mod arguments;
pub mod backend;
pub mod lazy;
pub mod store;
pub mod symmetric;

pub use arguments::throw;

use crate::elf::Import;
use crate::hook;

pub fn attach(imports: &[Import], known_version: bool) -> bool {
    let readable = arguments::prepare(known_version);
    hook::rebind(imports, &store::hooks());
    hook::rebind(imports, &symmetric::hooks());
    readable && backend::attach(imports)
}
