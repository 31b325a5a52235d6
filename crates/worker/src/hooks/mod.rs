//! The functions that stand in front of torch's, Gloo's, NCCL's and CUDA's.

pub mod cuda;
pub mod errors;
pub(crate) mod gloo;
pub mod nccl;
pub(crate) mod torch;

use std::path::Path;

use crate::sys::{elf, patch};

/// Which backends can be watched in this torch.
pub struct Attached {
    pub gloo: bool,
    pub nccl: bool,
    /// The NCCL functions that torch imports, and that the hooks do not know.
    pub unknown_nccl: Vec<String>,
}

/// Rebinds the imports of the libraries in torch's `lib` folder. `known_version` says that the
/// layout of torch's option structs has been checked.
pub fn attach(folder: &Path, known_version: bool) -> Attached {
    let objects = elf::loaded().into_iter().filter(|object| object.is_in(folder));
    // RCCL has the names of NCCL, and none of what the hooks need from CUDA.
    let objects = objects.filter(|object| !object.is_named("libtorch_hip"));
    let imports: Vec<_> = objects.flat_map(|object| object.imports()).collect();
    let backends = torch::attach(&imports, known_version);
    let gloo = patch::rebind(&imports, &gloo::hooks()).is_empty();
    patch::rebind(&imports, &cuda::hooks());
    let nccl = nccl::attach(&imports);
    tracing::info!(backends, gloo, nccl, known_version, "attached to torch");
    Attached {
        gloo: backends && gloo,
        nccl: backends && nccl,
        unknown_nccl: nccl::unknown(&imports),
    }
}

/// Called as Python exits, before CUDA tears itself down under the helper threads.
pub fn wind_down() {
    torch::symmetric::wind_down();
    nccl::wind_down();
    cuda::wind_down();
}
