//! Damages the messages and incidents of simulated jobs, and decodes them.
//!
//! `FUZZ=100 cargo test -p rankwatch-core --test simulated fuzz` tries a hundred times as many.

use std::collections::HashSet;
use std::mem::discriminant;

use rankwatch_core::protocol::peer_message::Message;
use rankwatch_core::protocol::wire::{self, Decoder};
use rankwatch_core::protocol::worker_message::{FromWorker, ToWorker};
use rankwatch_core::types::incident::Incident;

use crate::cluster::Cluster;
use crate::generate::Generator;
use crate::plant::Flaw;
use crate::program::ms;

fn rounds(usual: u32) -> u32 {
    usual * std::env::var("FUZZ").map_or(1, |times| times.parse().expect("FUZZ is a number"))
}

/// What keepers say and write in one job for each flaw.
fn corpus() -> (Vec<Message>, Vec<Incident>) {
    let (mut messages, mut incidents) = (Vec::new(), Vec::new());
    for (seed, flaw) in (0..).zip(Flaw::ALL) {
        let mut generator = Generator::new(seed);
        generator.plant(flaw);
        let mut cluster = Cluster::new(&generator.program, seed);
        cluster.recording = Some(Vec::new());
        cluster.run_until(ms(10_000));
        messages.append(cluster.recording.as_mut().unwrap());
        incidents.append(&mut cluster.announced);
    }
    let mut seen = HashSet::new();
    messages.retain(|message| {
        seen.insert((discriminant(message), wire::encode(message).unwrap().len()))
    });
    (messages, incidents)
}

fn damage(bytes: &mut Vec<u8>, splinters: &[&[u8]], random: &mut fastrand::Rng) {
    for _ in 0..random.u8(1..4) {
        let start = random.usize(..=bytes.len());
        let end = (start + random.usize(..4)).min(bytes.len());
        let replacement = match random.u8(..8) {
            0 => return bytes.truncate(start),
            1 => bytes[random.usize(..=start)..start].to_vec(),
            2 | 3 => random.choice(splinters).unwrap().to_vec(),
            _ => (start..end).map(|_| random.u8(..)).collect(),
        };
        bytes.splice(start..end, replacement);
    }
}

#[test]
fn a_damaged_frame_is_decoded_or_refused_in_little_memory() {
    // The greatest lengths, counts and times that postcard can spell.
    let splinters: [&[u8]; 4] = [&[0], &[0xff, 0xff, 0xff, 0xff, 0x0f], &[0xff; 9], &[0xff, 0x7f]];
    let (messages, mut random) = (corpus().0, fastrand::Rng::with_seed(1));
    let (mut decoded, mut refused) = (0, 0);
    for _ in 0..rounds(20_000) {
        let mut body = wire::encode(random.choice(&messages).unwrap()).unwrap().split_off(4);
        damage(&mut body, &splinters, &mut random);
        let fed = || {
            let mut decoder = Decoder::default();
            decoder.feed(&(body.len() as u32).to_le_bytes());
            decoder.feed(&body);
            decoder
        };
        let used = allocation_counter::measure(|| {
            let _ = (fed().take::<FromWorker>(), fed().take::<ToWorker>());
            match fed().take::<Message>() {
                Ok(message) => {
                    wire::encode(&message.expect("the frame is whole")).unwrap();
                    decoded += 1;
                }
                Err(_) => refused += 1,
            }
        });
        // serde reserves at most 1 MiB for a list, whatever length it claims.
        assert!(used.bytes_max < 4 << 20, "{} bytes for {body:?}", used.bytes_max);
    }
    assert!(decoded > 1000 && refused > 1000, "{decoded} decoded, {refused} refused");
}

#[test]
fn an_oversized_frame_is_refused_by_its_header() {
    let mut decoder = Decoder::default();
    decoder.feed(&u32::MAX.to_le_bytes());
    assert!(matches!(decoder.take::<Message>(), Err(wire::WireError::TooLarge(_))));
}

#[test]
fn a_damaged_incident_is_read_or_refused() {
    let splinters = ["null", "[]", "-1", "1e999", "4294967295", "\\u001b[2J", "\\ud800", "é", "\""];
    let splinters = splinters.map(str::as_bytes);
    let (incidents, mut random) = (corpus().1, fastrand::Rng::with_seed(1));
    let (mut read, mut refused) = (0, 0);
    for _ in 0..rounds(4000) {
        let whole = random.choice(&incidents).unwrap();
        let mut bytes = serde_json::to_vec(whole).unwrap();
        damage(&mut bytes, &splinters, &mut random);
        match Incident::from_json(&bytes) {
            Ok(mut incident) => {
                whole.clone().absorb(&incident);
                incident.absorb(whole);
                assert!(!incident.announcement().concat().contains('\u{1b}'));
                read += 1;
            }
            Err(_) => refused += 1,
        }
    }
    assert!(read > 100 && refused > 100, "{read} read, {refused} refused");
}
