//! A short computation on all of a GPU's multiprocessors, whose result the CPU knows.

use std::ffi::{CStr, c_int};

use rankwatch_core::types::health::{Finding, Grade};

use crate::sys::driver;

const PTX: &CStr =
    match CStr::from_bytes_with_nul(concat!(include_str!("known_answer.ptx"), "\0").as_bytes()) {
        Ok(text) => text,
        Err(_) => panic!("the kernel's text holds a zero byte"),
    };
/// More than any GPU runs at once, so that each multiprocessor gets some.
const BLOCKS: u32 = 2048;
const THREADS: u32 = 256;
const ROUNDS: u32 = 1024;
const ECC_UNCORRECTABLE: c_int = 214;

/// Makes a context that lasts until the process ends.
pub fn compute(uuid: &str) -> Finding {
    let skipped = |why: &str| (Grade::Skipped, format!("no computation was tried: {why}"));
    let is_wanted = |device: &c_int| driver::uuid(*device).as_deref() == Some(uuid);
    let (grade, text) = match driver::start().map(|()| driver::devices().find(is_wanted)) {
        Err(code) => skipped(&driver::why(code)),
        Ok(None) => skipped("CUDA does not list it"),
        // A context of ours would lock the worker out.
        Ok(Some(device)) if !driver::is_shared(device) => skipped("it is in exclusive mode"),
        Ok(Some(device)) => match run(device) {
            Ok(answers) => judge(&answers),
            Err(ECC_UNCORRECTABLE) => {
                (Grade::Failed, "a short computation met an uncorrectable ECC error".to_owned())
            }
            // A full GPU or an old driver can cause the others, and so can a client of its MPS.
            Err(code) => (
                Grade::Skipped,
                format!("a short computation could not run: {}", driver::why(code)),
            ),
        },
    };
    Finding::new(grade, format!("{uuid}: {text}"))
}

fn run(device: c_int) -> Result<Vec<u32>, c_int> {
    driver::adopt_context(driver::primary_context(device)?);
    let kernel = driver::load_kernel(PTX, c"known_answer")?;
    let (stream, done) = (driver::new_stream()?, driver::new_event()?);
    let count = (BLOCKS * THREADS) as usize;
    let length = count * size_of::<u32>();
    let (on_gpu, on_host) = (driver::allocate(length)?, driver::allocate_pinned(length)?);
    // SAFETY: both ranges hold a word for each thread, and are never freed.
    unsafe {
        driver::launch(kernel, (BLOCKS, THREADS), stream, on_gpu)?;
        driver::copy_to_host(on_host, on_gpu, length, stream)?;
    }
    driver::record(done, stream)?;
    driver::await_event(done)?;
    // SAFETY: the copy has filled this range.
    Ok(unsafe { std::slice::from_raw_parts(on_host as *const u32, count) }.to_vec())
}

/// Each operation is exact or rounds as IEEE 754 says, so a GPU must give the same bits.
fn answer(thread: u32) -> u32 {
    let (mut mixed, mut sum) = (thread, 0.0f32);
    for _ in 0..ROUNDS {
        mixed = mixed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        sum = sum.mul_add(0.75, (mixed >> 8) as f32);
        mixed = mixed.wrapping_add(sum.to_bits());
    }
    mixed
}

fn judge(answers: &[u32]) -> (Grade, String) {
    let right: Vec<_> = (0..THREADS).map(answer).collect();
    let wrong =
        answers.iter().zip(right.iter().cycle()).filter(|(got, right)| got != right).count();
    let mut blocks = answers.chunks(right.len());
    let first = blocks.next();
    if wrong == 0 {
        (Grade::Passed, "a short computation gave the known answer".to_owned())
    } else if blocks.all(|block| Some(block) == first) {
        // Broken hardware would not err in the same way in every multiprocessor.
        let text = "a short computation gave the same wrong answer everywhere, which points to the \
                    driver's compiler and not to the hardware";
        (Grade::Warning, text.to_owned())
    } else {
        (
            Grade::Failed,
            format!("a short computation got {wrong} of {} answers wrong", answers.len()),
        )
    }
}
