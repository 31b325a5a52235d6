//! Divides a rank's calls into steps, and measures how long it waits in each.
//!
//! A step lasts from one end of the *marker* to the next. That is the rarest of the large
//! reductions that recur, such as the one for the embedding's gradient.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::Time;
use crate::protocol::waits::Waits;
use crate::types::call::{Call, CallTimes, Channel, Op, Progress, Route, SiteId, Status};
use crate::types::ranks::Rank;
use crate::types::timers;

const MOST_KINDS: usize = 1024;
const MOST_STEPS: usize = 1024;
/// In calls. A step that logs makes some more than the others.
const SHORTEST_ABSENCE: u64 = 64;
/// In a job's first steps, the reduction that is to be the marker has not recurred often enough.
const FIRST_CALLS: u64 = 4096;
const FEWEST_STEPS: usize = 12;
const SAMPLES_IN_A_GPU_STEP: u32 = 25;
/// Work on any other stream may run beside the script's kernels.
const DEFAULT_STREAM: u64 = 0;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Kind {
    channel: Channel,
    op: Op,
    /// Zero unless it is a reduction.
    elements: u64,
}

impl Kind {
    /// As the reduction of a loss is beside that of the gradients.
    fn is_small_beside(self, other: Self) -> bool {
        self.elements < (other.elements / 1000).max(other.elements.min(16))
    }
}

#[derive(Clone, Copy, Default)]
struct Recurrence {
    call_id: u64,
    /// The last three, in calls. The shortest is zero until there are three.
    gaps: [u64; 3],
}

impl Recurrence {
    fn gap(&self) -> u64 {
        self.gaps.into_iter().min().unwrap_or_default()
    }

    fn has_ceased(&self, call_id: u64) -> bool {
        let longest = self.gaps.into_iter().max().unwrap_or_default();
        call_id.saturating_sub(self.call_id) > longest.saturating_mul(4).max(SHORTEST_ABSENCE)
    }
}

struct Marker {
    kind: Kind,
    recurrence: Recurrence,
    site: SiteId,
    on_gpu: bool,
    chosen_at: Time,
    /// By the worker's clock, or on a GPU by the keeper's.
    ended_at: Time,
}

/// A length of time that counts no moment twice.
#[derive(Default)]
struct Union {
    length: Duration,
    until: Time,
}

impl Union {
    fn add(&mut self, from: Time, to: Time) {
        self.length += to.saturating_sub(from.max(self.until));
        self.until = self.until.max(to);
    }
}

#[derive(Clone, Copy)]
struct Step {
    lasted: Duration,
    waited: Duration,
    in_calls: Duration,
}

#[derive(Default)]
pub struct Steps {
    kinds: BTreeMap<Kind, Recurrence>,
    marker: Option<Marker>,
    done: VecDeque<Step>,
    /// Follows the length of a step, and is slow to follow a single long one.
    pace: Duration,

    /// These three are of the step that is under way.
    held_up: Union,
    in_calls: Union,
    longest_call: Duration,

    sampled_at: Time,
    /// For how long each call that runs on the GPU has been seen to.
    running: BTreeMap<u64, Duration>,
}

impl Steps {
    pub fn record(&mut self, now: Time, call: &Call, status: Status) {
        if status.progress != Progress::Done || status.cancelled {
            return;
        }
        let ended_at = match status.times {
            Some(CallTimes { began, awaited, ended }) => {
                self.held_up.add(awaited.unwrap_or(ended), ended);
                self.in_calls.add(began, ended);
                self.longest_call = self.longest_call.max(ended.saturating_sub(began));
                ended
            }
            None if status.stream.is_some() => now,
            None => return,
        };
        if call.position.channel.route == Route::All {
            self.note_collective(now, call, ended_at, status.times.is_none());
        }
    }

    /// A GPU tells whether a call runs, and not since when. `running` has call ids and streams.
    pub fn sample(&mut self, now: Time, running: impl Iterator<Item = (u64, u64)>) {
        let passed = now.saturating_sub(std::mem::replace(&mut self.sampled_at, now));
        let (before, mut holds_up) = (std::mem::take(&mut self.running), false);
        // In a model's first backward pass, each layer looks like a step.
        let is_settled = (self.marker.as_ref())
            .is_some_and(|marker| now >= marker.chosen_at + timers::FIRST_GPU_STEPS);
        for (call_id, stream) in running {
            let lasted = before.get(&call_id).copied().unwrap_or_default() + passed;
            self.running.insert(call_id, lasted);
            holds_up |= stream == DEFAULT_STREAM;
            if is_settled {
                self.longest_call = self.longest_call.max(lasted);
            }
        }
        self.held_up.length += passed * u32::from(holds_up);
        self.in_calls.length += passed * u32::from(!self.running.is_empty());
    }

    /// How soon `sample` is due again, if it is needed.
    pub fn sample_interval(&self) -> Option<Duration> {
        let marker = self.marker.as_ref().filter(|marker| marker.on_gpu)?;
        let goes_on = self.sampled_at < marker.ended_at + self.pace * 4;
        (goes_on && self.pace >= timers::SHORTEST_GPU_STEP)
            .then(|| (self.pace / SAMPLES_IN_A_GPU_STEP).max(timers::MIN_SAMPLE_INTERVAL))
    }

    fn note_collective(&mut self, now: Time, call: &Call, ended_at: Time, on_gpu: bool) {
        let (op, call_id) = (call.signature.op, call.call_id);
        let reduces = matches!(op, Op::AllReduce | Op::ReduceScatter);
        let elements = call.signature.count.filter(|_| reduces).unwrap_or_default();
        let kind = Kind { channel: call.position.channel, op, elements };
        if self.kinds.len() >= MOST_KINDS {
            let marker = self.marker.as_ref().map(|marker| marker.kind);
            self.kinds.retain(|kind, _| Some(*kind) == marker);
        }
        let known = self.kinds.entry(kind).or_insert(Recurrence { call_id, gaps: [0; 3] });
        known.gaps = [call_id.abs_diff(known.call_id), known.gaps[0], known.gaps[1]];
        known.call_id = call_id;
        let recurrence = *known;

        if let Some(marker) = self.marker.as_mut().filter(|marker| marker.kind == kind) {
            let lasted = ended_at.saturating_sub(std::mem::replace(&mut marker.ended_at, ended_at));
            (marker.recurrence, marker.site) = (recurrence, call.site);
            return self.end_step(lasted);
        }
        let is_better = |marker: &Marker| {
            let is_rarer = recurrence.gap() > marker.recurrence.gap().saturating_mul(3) / 2;
            marker.recurrence.has_ceased(call_id)
                || marker.kind.is_small_beside(kind)
                || (is_rarer && !kind.is_small_beside(marker.kind))
        };
        if recurrence.gap() > 0 && self.marker.as_ref().is_none_or(is_better) {
            let site = call.site;
            self.marker = Some(Marker { kind, recurrence, site, on_gpu, chosen_at: now, ended_at });
            self.end_step(Duration::ZERO);
            (self.done, self.pace) = Default::default();
        }
    }

    fn end_step(&mut self, lasted: Duration) {
        // Each of the calls that overlap with the script's work sees the same delay again, so
        // their sum would overstate it.
        let longest_call = std::mem::take(&mut self.longest_call);
        let waited = std::mem::take(&mut self.held_up.length).max(longest_call);
        let in_calls = std::mem::take(&mut self.in_calls.length);
        if lasted.is_zero() {
            return;
        }
        self.pace = if self.pace.is_zero() { lasted } else { lasted.min(self.pace * 5 / 4) };
        if self.done.len() == MOST_STEPS {
            self.done.pop_front();
        }
        self.done.push_back(Step { lasted, waited, in_calls });
    }

    /// How many there have been since the last `take`.
    pub fn count(&self) -> usize {
        self.done.len()
    }

    pub fn pace(&self) -> Duration {
        self.pace
    }

    /// Where the script makes the marker's call.
    pub fn site(&self) -> Option<SiteId> {
        self.marker.as_ref().map(|marker| marker.site)
    }

    fn may_be_a_layers(&self, marker: &Marker) -> bool {
        let call_id = marker.recurrence.call_id;
        let may_take_over = |(kind, new): (&Kind, &Recurrence)| {
            let is_expected = call_id <= new.call_id.saturating_add(new.gaps[0].saturating_mul(2));
            new.gap() == 0 && is_expected && !kind.is_small_beside(marker.kind)
        };
        call_id < FIRST_CALLS && self.kinds.iter().any(may_take_over)
    }

    /// `None` if they are too few or too short to tell anything.
    pub fn take(&mut self, rank: Rank) -> Option<Waits> {
        let steps = std::mem::take(&mut self.done);
        let marker = self
            .marker
            .as_ref()
            .filter(|it| steps.len() >= FEWEST_STEPS && !self.may_be_a_layers(it))?;
        let middle_half = |measure: fn(&Step) -> f32| {
            let mut values: Vec<_> = steps.iter().map(measure).collect();
            values.sort_by(f32::total_cmp);
            let middle = &values[values.len() / 4..values.len() - values.len() / 4];
            (middle[0], middle.iter().sum::<f32>() / middle.len() as f32, middle[middle.len() - 1])
        };
        let (_, step, _) = middle_half(|step| step.lasted.as_secs_f32());
        let (_, in_calls, _) = middle_half(|step| step.in_calls.div_duration_f32(step.lasted));
        let (lower_quartile, average, upper_quartile) =
            middle_half(|step| step.waited.div_duration_f32(step.lasted).min(1.0));
        let (group, on_gpu) = (marker.kind.channel.group, marker.on_gpu);
        let waits =
            Waits { rank, group, on_gpu, step, lower_quartile, average, upper_quartile, in_calls };
        (!on_gpu || step >= timers::SHORTEST_GPU_STEP.as_secs_f32()).then_some(waits)
    }
}
