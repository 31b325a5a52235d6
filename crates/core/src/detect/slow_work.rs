//! Knows by its name the work in which a healthy rank may long wait for something outside the job:
//! a file system, an object store, a compiler's lock or a service that grades answers.

use crate::types::stack::Frame;

/// A word of a function's or a phase's name begins with one of these.
const STEMS: [&str; 12] = [
    "save",
    "saving",
    "checkpoint",
    "ckpt",
    "export",
    "upload",
    "download",
    "push",
    "compil",
    "autotun",
    "eval",
    "validat",
];
const LIBRARIES: [&str; 9] = [
    "/torch/serialization.py",
    "/torch/distributed/checkpoint/",
    "/torch/_inductor/async_compile.py",
    "/torch/_inductor/codecache.py",
    "/torch/utils/cpp_extension.py",
    "/triton/compiler/",
    "/safetensors/",
    "/huggingface_hub/",
    "/shutil.py",
];
/// These have such names, and are around a model's ordinary forward pass.
const WRAPPERS: [&str; 3] =
    ["/torch/_dynamo/eval_frame.py", "/torch/utils/checkpoint.py", "/checkpoint_wrapper.py"];

pub fn is_named_so(name: &str) -> bool {
    let name = name.to_lowercase();
    let mut words = name.split(|letter: char| !letter.is_alphabetic());
    words.any(|word| STEMS.iter().any(|stem| word.starts_with(stem)))
}

pub fn is_on(stack: &[Frame]) -> bool {
    stack.iter().any(|frame| {
        let is_in = |places: &[&str]| places.iter().any(|place| frame.file.contains(place));
        is_in(&LIBRARIES) || (is_named_so(&frame.function) && !is_in(&WRAPPERS))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn saves_compiles_and_evaluations_are_told_from_a_step() {
        let is_slow = |file, function| {
            is_on(&[Frame::new("train.py", 1, "main"), Frame::new(file, 1, function)])
        };
        assert!(is_slow("/lib/torch/serialization.py", "__exit__"));
        assert!(is_slow("/lib/torch/_dynamo/convert_frame.py", "_compile"));
        assert!(is_slow("train.py", "run_evaluation") && is_slow("train.py", "saveModel"));
        assert!(!is_slow("/lib/torch/_dynamo/eval_frame.py", "compile_wrapper"));
        assert!(!is_slow("/lib/torch/utils/checkpoint.py", "checkpoint"));
        assert!(!is_slow("/checkpoints/train.py", "retrieval_step"));
    }
}
