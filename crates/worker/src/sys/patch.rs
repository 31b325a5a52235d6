//! Puts a function of ours in front of an imported one.

use std::sync::atomic::{AtomicUsize, Ordering};

use tracing::{debug, trace};

use super::elf::{self, Import};

pub struct Hook {
    pub name: &'static str,
    /// The function that torch would have called.
    pub real: &'static AtomicUsize,
    pub replacement: usize,
}

/// Makes a [`Hook`] from a symbol, its C signature, and a body that can call the real function.
///
/// C++ exceptions unwind through the body, so it does its clean-up in `Drop`. It must not panic.
#[macro_export]
macro_rules! hook {
    ($name:expr, |$real:ident $(, $argument:ident: $type:ty)*| -> $result:ty $body:block) => {{
        use std::sync::atomic::{AtomicUsize, Ordering};
        static REAL: AtomicUsize = AtomicUsize::new(0);
        #[allow(clippy::too_many_arguments, clippy::unused_unit)]
        extern "C-unwind" fn replacement($($argument: $type),*) -> $result {
            type Real = extern "C-unwind" fn($($type),*) -> $result;
            // SAFETY: `Hook::bind` stores the function before any slot leads here, and the hook
            // declares its signature.
            let $real = unsafe { std::mem::transmute::<usize, Real>(REAL.load(Ordering::Acquire)) };
            $body
        }
        $crate::Hook { name: $name, real: &REAL, replacement: replacement as *const () as usize }
    }};
}

impl Hook {
    pub(crate) fn bind(&self, import: &Import) -> bool {
        match import.target() {
            Some(target) if target == self.replacement => true,
            Some(target) => {
                // The first library to import the symbol decides which function is the real one.
                _ = self.real.compare_exchange(0, target, Ordering::AcqRel, Ordering::Acquire);
                // SAFETY: the hook has the signature of the symbol.
                unsafe { import.redirect(self.replacement) }
            }
            None => false,
        }
    }
}

/// Binds the hooks wherever their symbols are imported, and returns those that found no place.
pub fn rebind(imports: &[Import], hooks: &[Hook]) -> Vec<&'static str> {
    let by_name: rustc_hash::FxHashMap<_, _> =
        hooks.iter().map(|hook| (hook.name.as_bytes(), hook)).collect();
    let mut unbound: Vec<_> = hooks.iter().map(|hook| hook.name).collect();
    for import in imports {
        if let Some(hook) = by_name.get(import.name).filter(|hook| hook.bind(import)) {
            trace!(symbol = hook.name, "bound a hook");
            unbound.retain(|name| *name != hook.name);
        }
    }
    debug!(bound = hooks.len() - unbound.len(), ?unbound, "bound hooks");
    unbound
}

/// Binds the hooks in every Python module that is written in C++. pybind11 modules share one
/// translator of exceptions, which lives in whichever of them was imported first.
pub fn rebind_in_cpp_modules(hooks: &[Hook]) {
    let is_module = |object: &elf::Object| {
        object.is_named("libtorch_python") || object.path().to_string_lossy().contains(".cpython-")
    };
    for imports in elf::loaded().into_iter().filter(is_module).map(elf::Object::imports) {
        if imports.iter().any(|import| import.name == b"__cxa_begin_catch") {
            rebind(&imports, hooks);
        }
    }
}

/// Runs when it goes out of scope, also while a C++ exception passes.
pub struct Finally<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}

/// Declares functions that are looked up when they are first wanted. A C++ one gives its mangled
/// name after `=`.
macro_rules! late_bound {
    ($library:expr; $($name:ident($($argument:ident: $type:ty),*) -> $result:ty $(= $symbol:literal)?;)*) => {$(
        /// `None` if the library is not loaded, or lacks the function.
        #[allow(non_snake_case, clippy::too_many_arguments)]
        pub(crate) unsafe fn $name($($argument: $type),*) -> Option<$result> {
            use std::sync::atomic::{AtomicUsize, Ordering};
            static ADDRESS: AtomicUsize = AtomicUsize::new(0);
            let mut address = ADDRESS.load(Ordering::Relaxed);
            if address == 0 {
                let [name, ..] = [$(concat!($symbol, "\0"),)? concat!(stringify!($name), "\0")];
                let name = std::ffi::CStr::from_bytes_with_nul(name.as_bytes()).ok()?;
                address = $crate::sys::elf::symbol($library, name)?;
                ADDRESS.store(address, Ordering::Relaxed);
            }
            type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
            // SAFETY: the declaration gives the signature, and the caller answers for the rest.
            Some(unsafe { std::mem::transmute::<usize, Function>(address)($($argument),*) })
        }
    )*};
}
