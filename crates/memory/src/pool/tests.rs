//! The lock is the process's, so the workers here take turns. `tests/test_pool.py` has real ones.

use std::os::unix::fs::{FileExt, MetadataExt};

use super::*;
use crate::mapping::HUGE_PAGE;

/// Each block holds its digest.
struct Fill<'a> {
    pool: &'a Pool,
    digests: &'a [u128],
    /// It fails after so many.
    left: usize,
    written: usize,
}

impl Writer for Fill<'_> {
    fn write(&mut self, block: usize, offset: u64) -> io::Result<()> {
        self.pool.memory.write_all_at(&[0xff; 16], offset)?;
        self.left = self.left.checked_sub(1).ok_or(io::ErrorKind::Other)?;
        self.written += 1;
        self.pool.memory.write_all_at(&self.digests[block].to_le_bytes(), offset)
    }

    fn finish(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn id(count: u64) -> CommitId {
    CommitId { count, ..CommitId::default() }
}

fn blocks(keys: std::ops::Range<u64>, versions: usize) -> Vec<Block> {
    keys.map(|key| Block { key, length: 16, versions }).collect()
}

/// Returns the offsets, and how many blocks were written.
fn store(
    pool: &Pool,
    count: u64,
    (blocks, digests): (&[Block], &[u128]),
    left: usize,
) -> io::Result<(Vec<u64>, usize)> {
    let mut fill = Fill { pool, digests, left, written: 0 };
    let visit = Visit { pool, commit_id: id(count), round: 0, go_on: &|| Ok(()) };
    Ok((visit.store(blocks, digests, &mut fill)?.offsets, fill.written))
}

fn keep(pool: &Pool, seat: usize, after: u64, kept: &[u64]) {
    let needed = Needed { after: id(after), kept: kept.iter().copied().map(id).collect() };
    pool.publish(seat, &needed).unwrap();
}

fn cells(pool: &Pool) -> u64 {
    pool.memory.metadata().unwrap().blocks() * 512 / HUGE_PAGE
}

#[test]
fn what_is_equal_or_unchanged_is_written_once_and_what_is_outdated_goes() {
    let pool = Pool::new().unwrap();
    let all = [blocks(0..2, 1), blocks(2..3, 2)].concat();
    (0..2).for_each(|seat| keep(&pool, seat, 0, &[]));
    let visit = Visit { pool: &pool, commit_id: id(1), round: 0, go_on: &|| Ok(()) };
    assert_eq!(visit.reserve(&all, Need::Required).unwrap(), 4 * HUGE_PAGE);
    assert_eq!(visit.reserve(&all, Need::Required).unwrap(), 0);
    for count in 1..9 {
        let written =
            [0, 1].map(|_| store(&pool, count, (&all, &[1, 2, count.into()]), 9).unwrap().1);
        assert_eq!((written, cells(&pool)), ([if count == 1 { 3 } else { 1 }, 0], 4));
        (0..2).for_each(|seat| keep(&pool, seat, count, &[count]));
    }
    for count in 9..11 {
        store(&pool, count, (&blocks(7..8, 1), &[5]), 9).unwrap();
        assert_eq!(cells(&pool), if count == 9 { 5 } else { 1 });
        (0..2).for_each(|seat| keep(&pool, seat, count, &[count]));
    }
}

#[test]
fn a_commit_stays_whole_while_its_keeper_needs_it() {
    for seed in 0..20 {
        let (pool, mut random) = (Pool::new().unwrap(), fastrand::Rng::with_seed(seed));
        // For each rank, the commits that it keeps, each with its digests and offsets.
        type Kept = (u64, Vec<u128>, Vec<u64>);
        let mut kept: [Vec<Kept>; 3] = Default::default();
        let mut counts = [0; 3];
        (0..3).for_each(|seat| keep(&pool, seat, 0, &[]));
        for _ in 0..150 {
            let rank = random.usize(..3);
            counts[rank] += 1;
            let (count, first) = (counts[rank], counts[rank] / 20);
            let digests: Vec<_> = (0..3).map(|_| random.u128(..4)).collect();
            let blocks = blocks(first..first + 3, 1);
            if let Ok((offsets, _)) = store(&pool, count, (&blocks, &digests), random.usize(..9)) {
                kept[rank].push((count, digests, offsets));
            }
            if kept[rank].len() > 2 {
                kept[rank].remove(random.usize(..3));
            }
            keep(&pool, rank, count, &kept[rank].iter().map(|one| one.0).collect::<Vec<_>>());
            for (_, digests, offsets) in kept.iter().flatten() {
                for (digest, offset) in digests.iter().zip(offsets) {
                    let mut found = [0; 16];
                    pool.memory.read_exact_at(&mut found, *offset).unwrap();
                    assert_eq!(u128::from_le_bytes(found), *digest, "with the seed {seed}");
                }
            }
        }
    }
}
