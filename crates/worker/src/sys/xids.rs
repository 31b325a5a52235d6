//! What a GPU's Xid errors and ECC counts say of its health, by NVIDIA's catalogue of Xids.

use rankwatch_core::types::health::Grade;

/// Uncorrected ECC errors. NVML counts them from the driver's load, so only a rise is news.
#[derive(Clone, Copy)]
pub struct Ecc {
    /// When the job began to use the GPU.
    pub before: Option<u64>,
    pub now: Option<u64>,
}

impl Ecc {
    fn new_errors(self) -> Option<u64> {
        self.now.zip(self.before).map(|(now, before)| now.saturating_sub(before))
    }
}

/// From the mildest to the gravest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Advice {
    Ignore,
    RestartProgram,
    Unlisted,
    AskDriver,
    CheckNvlink,
    CheckMemory,
    ResetGpu,
    RebootHost,
}

/// An ECC error that the GPU has confined to the program that met it.
const CONTAINED: u64 = 94;
/// A context switch that timed out, which a program's own kernel can bring about.
const SWITCH_TIMEOUT: u64 = 109;

fn advice(xid: u64) -> Advice {
    match xid {
        // 45 is the clean-up after a program's end or another Xid, which then decides.
        43 | 45 | 63 | 92 | 93 | 121 => Advice::Ignore,
        8 | 13 | 31 | 32 | CONTAINED | 137 => Advice::RestartProgram,
        154 => Advice::AskDriver,
        74 => Advice::CheckNvlink,
        48 => Advice::CheckMemory,
        62 | 64 | 95 | SWITCH_TIMEOUT | 110 | 119 | 120 | 140 | 143 => Advice::ResetGpu,
        79 => Advice::RebootHost,
        _ => Advice::Unlisted,
    }
}

/// `xids` are those since the job began to use the GPU, if they could be read.
pub fn judge(xids: Option<&[u64]>, ecc: Ecc) -> String {
    format!("{}; {}", facts(xids, ecc), verdict(xids, ecc.new_errors()))
}

/// As [`judge`], with what that means for the host. It fails only on what no program can cause
/// and no restart mends. The rest is left to the driver's recovery action.
pub fn grade(xids: Option<&[u64]>, ecc: Ecc) -> (Grade, String) {
    let seen = xids.unwrap_or_default();
    let memory_error = if seen.contains(&CONTAINED) { Grade::Warning } else { Grade::Failed };
    let of_xid = |xid: &u64| match advice(*xid) {
        _ if [CONTAINED, SWITCH_TIMEOUT].contains(xid) => Grade::Warning,
        Advice::Ignore | Advice::RestartProgram => Grade::Passed,
        // An error on a link may be that of the GPU at its other end.
        Advice::Unlisted | Advice::AskDriver | Advice::CheckNvlink => Grade::Warning,
        Advice::CheckMemory => memory_error,
        Advice::ResetGpu | Advice::RebootHost => Grade::Failed,
    };
    let of_ecc = (ecc.new_errors() > Some(0)).then_some(memory_error);
    let unseen = if xids.is_some() { Grade::Passed } else { Grade::Skipped };
    (seen.iter().map(of_xid).chain(of_ecc).fold(unseen, Grade::max), judge(xids, ecc))
}

pub fn facts(xids: Option<&[u64]>, ecc: Ecc) -> String {
    let errors = match xids {
        None => "Xid errors cannot be read".to_owned(),
        Some([]) => "no Xid error".to_owned(),
        Some(xids) => xids.iter().map(|xid| format!("Xid {xid}")).collect::<Vec<_>>().join(", "),
    };
    let counts = match (ecc.new_errors(), ecc.now) {
        (Some(new), _) => format!("{new} new uncorrected ECC errors"),
        (None, Some(all)) => format!("{all} uncorrected ECC errors since the driver was loaded"),
        (None, None) => "no ECC counters".to_owned(),
    };
    format!("{errors}, {counts}")
}

fn verdict(xids: Option<&[u64]>, new_ecc: Option<u64>) -> String {
    let seen = xids.unwrap_or_default();
    let contained = seen.contains(&CONTAINED);
    let from_ecc = (new_ecc > Some(0) && !contained).then_some(Advice::CheckMemory);
    let action = match seen.iter().copied().map(advice).chain(from_ecc).max() {
        Some(Advice::RebootHost) => "reboot the host",
        Some(Advice::ResetGpu) => "reset the GPU",
        Some(Advice::CheckMemory) => "follow NVIDIA's procedure for double-bit ECC errors",
        Some(Advice::CheckNvlink) => "follow NVIDIA's procedure for NVLink errors",
        Some(Advice::AskDriver) => "take the recovery action that `nvidia-smi -q` shows",
        Some(Advice::Unlisted) => return "look the Xid up in NVIDIA's catalogue".to_owned(),
        _ if contained => {
            return "the GPU has contained a memory error, so a restart is enough".to_owned();
        }
        _ if xids.is_some() && new_ecc.is_some() => return "no sign of bad hardware".to_owned(),
        _ => return "too little to judge the hardware".to_owned(),
    };
    format!("this points to the hardware or the driver: {action}")
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: Ecc = Ecc { before: Some(0), now: Some(0) };

    #[test]
    fn ecc_errors_count_only_if_they_are_new() {
        let said = |before, now| judge(Some(&[]), Ecc { before, now: Some(now) });
        let healthy = "no Xid error, 0 new uncorrected ECC errors; no sign of bad hardware";
        assert_eq!(said(Some(3), 3), healthy);
        assert_eq!(said(Some(3), 0), healthy);
        assert!(said(Some(3), 5).contains("2 new uncorrected ECC errors; this points to the hard"));
        assert!(said(None, 3).ends_with("driver was loaded; too little to judge the hardware"));
    }

    #[test]
    fn each_xid_gets_nvidias_advice() {
        let table: [(&[u64], &str); 8] = [
            (&[43, 45, 63, 92, 93, 121, 8, 13, 31, 32, 137], "; no sign of bad hardware"),
            (&[94], "a restart is enough"),
            (&[62, 64, 95, 109, 110, 119, 120, 140, 143], "driver: reset the GPU"),
            (&[79], "driver: reboot the host"),
            (&[48], "double-bit ECC errors"),
            (&[74], "NVLink errors"),
            (&[154], "`nvidia-smi -q` shows"),
            (&[1, 999], "; look the Xid up in NVIDIA's catalogue"),
        ];
        for (xids, ending) in table {
            for xid in xids {
                assert!(judge(Some(&[*xid]), CLEAN).ends_with(ending), "Xid {xid}");
            }
        }
    }

    #[test]
    fn a_host_fails_only_on_what_no_program_causes() {
        let fails = |xids: &[u64], ecc| grade(Some(xids), ecc).0 == Grade::Failed;
        let grave: Vec<_> = (0..1000).filter(|xid| fails(&[13, *xid], CLEAN)).collect();
        assert_eq!(grave, [48, 62, 64, 79, 95, 110, 119, 120, 140, 143]);
        let risen = Ecc { before: Some(3), now: Some(4) };
        assert!(fails(&[], risen) && fails(&[94, 95], risen));
        assert!(!fails(&[48, 94, 63], risen) && !fails(&[], Ecc { before: None, ..risen }));
    }

    #[test]
    fn the_gravest_finding_decides() {
        let risen = Ecc { before: Some(0), now: Some(1) };
        assert!(judge(Some(&[45, 79, 13, 154]), CLEAN).ends_with("reboot the host"));
        assert!(judge(Some(&[94, 63]), risen).ends_with("a restart is enough"));
        assert!(judge(Some(&[94, 95]), risen).ends_with("reset the GPU"));
        assert!(judge(None, risen).ends_with("double-bit ECC errors"));
        assert!(judge(None, CLEAN).ends_with("too little to judge the hardware"));
    }
}
