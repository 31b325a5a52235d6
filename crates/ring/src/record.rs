//! A call as plain words. Reading never trusts them, since a wild write can reach the ring.

use std::time::Duration;

use rankwatch_core::types::call::{Call, CallPosition, Channel, Op, Route, Signature, Splits};

pub const WORDS: usize = 10;

fn join(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

fn split(word: u64) -> (u32, u32) {
    (word as u32, (word >> 32) as u32)
}

/// All ones stand for a missing value.
pub fn pack(call: &Call) -> [u64; WORDS] {
    let Signature { op, dtype, count, root, reduction, commits } = call.signature;
    let Splits([hash, by_sender, by_receiver]) = call.splits;
    let (route, from, to, tag) = match call.position.channel.route {
        Route::All => (0, 0, 0, 0),
        Route::Pair { from, to, tag } => (1, from, to, tag),
        Route::AnySource { to, tag } => (2, 0, to, tag),
    };
    let small = [op as u8, route, dtype.unwrap_or(u8::MAX), reduction.unwrap_or(u8::MAX)];
    let limit = call.limit.and_then(|limit| u64::try_from(limit.as_millis()).ok());
    [
        call.position.channel.group,
        call.position.seq,
        call.digest,
        count.unwrap_or(u64::MAX),
        limit.unwrap_or(u64::MAX),
        join(u32::from_le_bytes(small), call.site),
        join(from, to),
        join(tag as u32, root.unwrap_or(u32::MAX)),
        join(commits.unwrap_or(u32::MAX), hash),
        join(by_sender, by_receiver),
    ]
}

pub fn unpack(call_id: u64, words: [u64; WORDS]) -> Option<Call> {
    let [
        group,
        seq,
        digest,
        count,
        limit,
        small_and_site,
        ends,
        tag_and_root,
        commits_and_hash,
        weighted,
    ] = words;
    let ((commits, hash), (by_sender, by_receiver)) = (split(commits_and_hash), split(weighted));
    let ((small, site), (from, to), (tag, root)) =
        (split(small_and_site), split(ends), split(tag_and_root));
    let [op, route, dtype, reduction] = small.to_le_bytes();
    let route = match route {
        0 => Route::All,
        1 => Route::Pair { from, to, tag: tag as i32 },
        2 => Route::AnySource { to, tag: tag as i32 },
        _ => return None,
    };
    let signature = Signature {
        op: Op::ALL.get(usize::from(op))?.0,
        dtype: (dtype != u8::MAX).then_some(dtype),
        count: (count != u64::MAX).then_some(count),
        root: (root != u32::MAX).then_some(root),
        reduction: (reduction != u8::MAX).then_some(reduction),
        commits: (commits != u32::MAX).then_some(commits),
    };
    let limit = (limit != u64::MAX).then(|| Duration::from_millis(limit));
    Some(Call {
        call_id,
        position: CallPosition { channel: Channel { group, route }, seq },
        signature,
        digest,
        splits: Splits([hash, by_sender, by_receiver]),
        site,
        limit,
    })
}
