//! What a GPU's Xid errors and ECC counts say of its health, by NVIDIA's catalogue of Xids.

/// Uncorrected ECC errors. NVML counts them from the driver's load, so only a rise is news.
#[derive(Clone, Copy)]
pub struct Ecc {
    /// When the job began to use the GPU.
    pub before: Option<u64>,
    pub now: Option<u64>,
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

fn advice(xid: u64) -> Advice {
    match xid {
        // 45 is the clean-up after a program's end or another Xid, which then decides.
        43 | 45 | 63 | 92 | 93 | 121 => Advice::Ignore,
        8 | 13 | 31 | 32 | CONTAINED | 137 => Advice::RestartProgram,
        154 => Advice::AskDriver,
        74 => Advice::CheckNvlink,
        48 => Advice::CheckMemory,
        62 | 64 | 95 | 109 | 110 | 119 | 120 | 140 | 143 => Advice::ResetGpu,
        79 => Advice::RebootHost,
        _ => Advice::Unlisted,
    }
}

/// `xids` are those since the job began to use the GPU, if they could be read.
pub fn judge(xids: Option<&[u64]>, ecc: Ecc) -> String {
    let new = ecc.now.zip(ecc.before).map(|(now, before)| now.saturating_sub(before));
    let errors = match xids {
        None => "Xid errors cannot be read".to_owned(),
        Some([]) => "no Xid error".to_owned(),
        Some(xids) => xids.iter().map(|xid| format!("Xid {xid}")).collect::<Vec<_>>().join(", "),
    };
    let counts = match (new, ecc.now) {
        (Some(new), _) => format!("{new} new uncorrected ECC errors"),
        (None, Some(all)) => format!("{all} uncorrected ECC errors since the driver was loaded"),
        (None, None) => "no ECC counters".to_owned(),
    };
    format!("{errors}, {counts}; {}", verdict(xids, new))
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
    fn the_gravest_finding_decides() {
        let risen = Ecc { before: Some(0), now: Some(1) };
        assert!(judge(Some(&[45, 79, 13, 154]), CLEAN).ends_with("reboot the host"));
        assert!(judge(Some(&[94, 63]), risen).ends_with("a restart is enough"));
        assert!(judge(Some(&[94, 95]), risen).ends_with("reset the GPU"));
        assert!(judge(None, risen).ends_with("double-bit ECC errors"));
        assert!(judge(None, CLEAN).ends_with("too little to judge the hardware"));
    }
}
