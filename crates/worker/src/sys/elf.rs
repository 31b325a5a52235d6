//! Finds and rewrites the slots through which a loaded library reaches a symbol: its global
//! offset table, and its C++ virtual tables.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use goblin::elf::dynamic::{
    DT_JMPREL, DT_PLTRELSZ, DT_RELA, DT_RELACOUNT, DT_RELASZ, DT_STRTAB, DT_SYMTAB,
};
#[cfg(target_arch = "aarch64")]
use goblin::elf::reloc::{
    R_AARCH64_ABS64 as ABSOLUTE, R_AARCH64_GLOB_DAT as GLOB_DAT, R_AARCH64_JUMP_SLOT as JUMP_SLOT,
};
#[cfg(not(target_arch = "aarch64"))]
use goblin::elf::reloc::{
    R_X86_64_64 as ABSOLUTE, R_X86_64_GLOB_DAT as GLOB_DAT, R_X86_64_JUMP_SLOT as JUMP_SLOT,
};
use goblin::elf64::reloc::{Rela, r_sym, r_type};
use libc::{Elf64_Phdr, Elf64_Sym};

/// Python never unloads an extension module or what it links to, so all of this stays valid.
#[derive(Clone, Copy)]
pub struct Object {
    name: &'static CStr,
    base: usize,
    segments: &'static [Elf64_Phdr],
}

#[derive(Clone, Copy)]
pub struct Import {
    pub name: &'static [u8],
    pub in_virtual_table: bool,
    object: Object,
    slot: usize,
    lazy: bool,
}

/// Nothing on other processors: the hooks rely on how x86-64 and arm64 pass arguments.
pub fn loaded() -> Vec<Object> {
    unsafe extern "C" fn collect(
        info: *mut libc::dl_phdr_info,
        _: usize,
        list: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid description, and `list` is the vector below.
        unsafe {
            let info = &*info;
            (*list.cast::<Vec<Object>>()).push(Object {
                name: if info.dlpi_name.is_null() { c"" } else { CStr::from_ptr(info.dlpi_name) },
                base: info.dlpi_addr as usize,
                segments: std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()),
            });
        }
        0
    }
    let mut objects: Vec<Object> = Vec::new();
    if cfg!(any(target_arch = "x86_64", target_arch = "aarch64")) {
        // SAFETY: `collect` only runs during this call.
        unsafe { libc::dl_iterate_phdr(Some(collect), (&raw mut objects).cast()) };
    }
    objects
}

/// The address of a symbol, from the libraries that everyone sees or else from this one.
pub fn symbol(library: &CStr, name: &CStr) -> Option<usize> {
    // SAFETY: both are C strings, and `RTLD_NOLOAD` runs no code.
    let address = unsafe {
        let global = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        let handle = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if global.is_null() && !handle.is_null() {
            libc::dlsym(handle, name.as_ptr())
        } else {
            global
        }
    };
    (!address.is_null()).then_some(address as usize)
}

/// The addresses that a symbol's data takes up.
pub fn extent(library: &CStr, name: &CStr) -> Option<Range<usize>> {
    const RTLD_DL_SYMENT: c_int = 1;
    let start = symbol(library, name)?;
    let (mut info, mut entry) = (std::mem::MaybeUninit::uninit(), std::ptr::null_mut());
    // SAFETY: both places are locals, and the loader gives null or an entry of a symbol table.
    let entry = unsafe {
        libc::dladdr1(start as *const c_void, info.as_mut_ptr(), &mut entry, RTLD_DL_SYMENT);
        entry.cast::<Elf64_Sym>().as_ref()
    }?;
    Some(start..start + entry.st_size as usize)
}

impl Object {
    pub fn path(&self) -> &'static Path {
        Path::new(OsStr::from_bytes(self.name.to_bytes()))
    }

    pub fn is_named(&self, prefix: &str) -> bool {
        self.path().file_name().is_some_and(|name| name.as_bytes().starts_with(prefix.as_bytes()))
    }

    /// Whether this is one of torch's own libraries: one that `folder` lists, or that lies beside
    /// them. In conda-forge's torch that folder holds symlinks, and the libraries load from
    /// elsewhere.
    pub fn is_in(&self, folder: &Path) -> bool {
        if !["libtorch", "libc10"].iter().any(|prefix| self.is_named(prefix)) {
            return false;
        }
        let (Some(name), Ok(file)) = (self.path().file_name(), self.path().canonicalize()) else {
            return false;
        };
        [name, OsStr::new("libtorch_cpu.so")].iter().any(|listed| {
            folder.join(listed).canonicalize().is_ok_and(|real| real.parent() == file.parent())
        })
    }

    fn ranges(&self, kind: u32) -> impl Iterator<Item = (Range<usize>, u32)> {
        self.segments.iter().filter(move |segment| segment.p_type == kind).map(|segment| {
            let start = self.base + segment.p_vaddr as usize;
            (start..start + segment.p_memsz as usize, segment.p_flags)
        })
    }

    fn dynamic(&self, tag: u64) -> Option<usize> {
        let (range, _) = self.ranges(libc::PT_DYNAMIC).next()?;
        // SAFETY: the dynamic segment is an array of tags and values.
        let entries: &[[usize; 2]] =
            unsafe { std::slice::from_raw_parts(range.start as *const _, range.len() / 16) };
        entries
            .iter()
            .take_while(|[found, _]| *found != 0)
            .find(|[found, _]| *found as u64 == tag)
            .map(|[_, value]| *value)
    }

    /// The loader makes most of these absolute, but not in a read-only dynamic segment.
    fn address(&self, tag: u64) -> Option<usize> {
        self.dynamic(tag).map(|value| if value < self.base { value + self.base } else { value })
    }

    fn relocations(&self, table: u64, size: u64) -> &'static [Rela] {
        let (Some(start), Some(size)) = (self.address(table), self.dynamic(size)) else {
            return &[];
        };
        // SAFETY: the dynamic segment says so.
        unsafe { std::slice::from_raw_parts(start as *const _, size / size_of::<Rela>()) }
    }

    pub fn imports(self) -> Vec<Import> {
        let (Some(symbols), Some(strings)) = (self.address(DT_SYMTAB), self.address(DT_STRTAB))
        else {
            return Vec::new();
        };
        let without_symbol = self.dynamic(DT_RELACOUNT).unwrap_or(0);
        let data = self.relocations(DT_RELA, DT_RELASZ).iter().skip(without_symbol);
        let all = data.chain(self.relocations(DT_JMPREL, DT_PLTRELSZ));
        let named = all.filter(|relocation| {
            matches!(r_type(relocation.r_info), ABSOLUTE | GLOB_DAT | JUMP_SLOT)
                && relocation.r_addend == 0
        });
        let imports = named.map(|relocation| {
            // SAFETY: the relocation names an entry of the symbol table, and that a C string.
            let name = unsafe {
                let symbol = &*(symbols as *const Elf64_Sym).add(r_sym(relocation.r_info) as usize);
                CStr::from_ptr((strings + symbol.st_name as usize) as *const _)
            };
            Import {
                name: name.to_bytes(),
                in_virtual_table: r_type(relocation.r_info) == ABSOLUTE,
                object: self,
                slot: self.base + relocation.r_offset as usize,
                lazy: r_type(relocation.r_info) == JUMP_SLOT,
            }
        });
        imports.collect()
    }
}

impl Import {
    fn cell(&self) -> &AtomicUsize {
        // SAFETY: the slot is an aligned pointer that others only read, or write as a whole.
        unsafe { AtomicUsize::from_ptr(self.slot as *mut usize) }
    }

    /// If this slot is in `table`, the one at the same place in the table that starts at `other`.
    /// `None` if that is not in the same library.
    pub fn counterpart(&self, table: &Range<usize>, other: usize) -> Option<Self> {
        let slot = table.contains(&self.slot).then(|| other + (self.slot - table.start))?;
        let inside = self.object.ranges(libc::PT_LOAD).any(|(range, _)| range.contains(&slot));
        inside.then_some(Self { slot, ..*self })
    }

    /// What the slot leads to.
    pub fn target(&self) -> Option<usize> {
        let value = self.cell().load(Ordering::Acquire);
        // A slot that is not bound yet leads to a stub, which would undo the rebinding.
        if self.lazy && self.object.ranges(libc::PT_LOAD).any(|(range, _)| range.contains(&value)) {
            return symbol(self.object.name, &std::ffi::CString::new(self.name).ok()?);
        }
        (value != 0).then_some(value)
    }

    /// # Safety
    /// `to` must be able to stand in for the symbol, for as long as the process lives.
    pub unsafe fn redirect(&self, to: usize) -> bool {
        let page_size = page_size::get();
        let page = self.slot & !(page_size - 1);
        let object = &self.object;
        let writable = |(range, flags): (Range<usize>, u32)| {
            range.contains(&self.slot) && flags & libc::PF_W != 0
        };
        // The loader protects the whole pages of this segment once it has relocated them.
        let sealed = |(range, _): (Range<usize>, u32)| {
            (range.start & !(page_size - 1)..range.end & !(page_size - 1)).contains(&page)
        };
        // SAFETY: the page is data of a loaded library, and stays readable throughout.
        let protect =
            |rights| unsafe { libc::mprotect(page as *mut c_void, page_size, rights) == 0 };
        let sealed = object.ranges(libc::PT_GNU_RELRO).any(sealed);
        if !object.ranges(libc::PT_LOAD).any(writable)
            || (sealed && !protect(libc::PROT_READ | libc::PROT_WRITE))
        {
            return false;
        }
        self.cell().store(to, Ordering::Release);
        if sealed {
            protect(libc::PROT_READ);
        }
        true
    }
}
