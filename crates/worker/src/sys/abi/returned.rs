//! C++ functions that return an object, such as a smart pointer or a vector.
//!
//! The caller passes the address at which the object is to be made. x86-64 passes it as a hidden
//! first argument, and so do our functions on every processor. arm64 passes it in the register x8,
//! which Rust cannot name in a signature, so there a few instructions move the arguments over.
//! They end in a jump and leave no frame, so C++ exceptions never meet them.

/// The most arguments that such a function may have, with its object. Each must be one word.
pub const ARGUMENTS: usize = 6;

/// What C++ calls in place of such a function.
#[derive(Clone, Copy)]
pub struct Entry(pub *const ());

// SAFETY: it is the address of code.
unsafe impl Sync for Entry {}

impl Entry {
    pub fn address(self) -> usize {
        self.0 as usize
    }
}

/// Gives the [`Entry`] of one of our functions.
#[cfg(not(target_arch = "aarch64"))]
macro_rules! returning_object {
    ($function:path) => {
        $crate::sys::abi::returned::Entry($function as *const ())
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! returning_object {
    ($function:path) => {{
        #[unsafe(naked)]
        extern "C-unwind" fn moved() {
            std::arch::naked_asm!(
                "bti c",
                "mov x6, x5",
                "mov x5, x4",
                "mov x4, x3",
                "mov x3, x2",
                "mov x2, x1",
                "mov x1, x0",
                "mov x0, x8",
                "b {}",
                sym $function,
            )
        }
        $crate::sys::abi::returned::Entry(moved as *const ())
    }};
}

pub(crate) use returning_object;

/// Gives what a hook is to return to C++. A function ignores the words beyond its own arguments.
///
/// # Safety
/// `function` must return an object that fits at `result`, and take these arguments.
#[inline]
pub unsafe fn call(function: usize, result: usize, arguments: [usize; ARGUMENTS]) -> usize {
    let [a, b, c, d, e, f] = arguments;
    #[cfg(not(target_arch = "aarch64"))]
    {
        type Function =
            extern "C-unwind" fn(usize, usize, usize, usize, usize, usize, usize) -> usize;
        // SAFETY: the caller's promise.
        let function = unsafe { std::mem::transmute::<usize, Function>(function) };
        function(result, a, b, c, d, e, f)
    }
    #[cfg(target_arch = "aarch64")]
    {
        // SAFETY: the caller's promise.
        unsafe { jump(a, b, c, d, e, f, result, function) };
        result
    }
}

#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
unsafe extern "C-unwind" fn jump(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
    result: usize,
    function: usize,
) {
    // Where branch targets are checked, a jump may enter a function only from x16 or x17.
    std::arch::naked_asm!("bti c", "mov x8, x6", "mov x16, x7", "br x16")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Too large for registers, so C returns it as C++ returns any object.
    #[repr(C)]
    struct Object([usize; ARGUMENTS]);

    type Maker = extern "C-unwind" fn(usize, usize, usize, usize, usize, usize) -> Object;

    extern "C-unwind" fn make(
        a: usize,
        b: usize,
        c: usize,
        d: usize,
        e: usize,
        f: usize,
    ) -> Object {
        assert_ne!(a, 0);
        Object([a, b, c, d, e, f])
    }

    extern "C-unwind" fn double(
        result: usize,
        a: usize,
        b: usize,
        c: usize,
        d: usize,
        e: usize,
        f: usize,
    ) -> usize {
        // SAFETY: `make` is such a function.
        unsafe { call(make as *const () as usize, result, [a, b, c, d, e, f].map(|word| 2 * word)) }
    }

    fn hooked() -> Maker {
        // SAFETY: that is how C++ sees the hook.
        std::hint::black_box(unsafe {
            std::mem::transmute::<usize, Maker>(returning_object!(double).address())
        })
    }

    #[test]
    fn a_hook_gets_each_argument_and_the_caller_gets_the_object() {
        assert_eq!(hooked()(1, 2, 3, 4, 5, 6).0, [2, 4, 6, 8, 10, 12]);
    }

    #[test]
    fn an_exception_passes_through_a_hook() {
        assert!(std::panic::catch_unwind(|| hooked()(0, 2, 3, 4, 5, 6)).is_err());
    }
}
