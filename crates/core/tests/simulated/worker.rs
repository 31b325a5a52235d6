//! One simulated worker: its threads, and what its hooks record and say.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rankwatch_core::Time;
use rankwatch_core::node::Event;
use rankwatch_core::protocol::worker_message::FromWorker;
use rankwatch_core::types::call::{
    Call, CallPosition, CallTimes, Channel, FIRST_DIGEST, GpuWait, Group, GroupId, NO_DIGEST, Op,
    Progress, Route, Signature, Status, UNNUMBERED,
};
use rankwatch_core::types::cause::Exit;
use rankwatch_core::types::stack::{Frame, StackSample};

use crate::backend::Record;
use crate::program::{FOREVER, Pause, Program, Request, Script, Step, ms};
use crate::snapshots::Snapshots;

/// Added to a group's id, this names the act of forming it.
const FORMING: GroupId = 1 << 32;
const NUMBERED_TAGS: std::ops::Range<i32> = 0..256;

#[derive(Default)]
struct Thread {
    steps: VecDeque<Step>,
    busy_until: Time,
    /// Its last step, if that was a pause.
    pause: Option<Pause>,
    /// The records that it has started and not yet seen end.
    started: VecDeque<usize>,
    gpu_wait: Option<GpuWait>,
}

#[derive(Default)]
pub struct Worker {
    pub records: Vec<Record>,
    /// The indices of the open records, in order.
    pub open: Vec<usize>,
    pub groups: BTreeMap<GroupId, Group>,
    /// What the keeper has yet to hear.
    pub outbox: Vec<Event>,
    pub exit: Option<Exit>,
    pub script: Script,
    pub snapshots: Snapshots,
    threads: [Thread; 2],
    /// Each channel's count and digest.
    channels: BTreeMap<Channel, (u64, u64)>,
    receives_from_anyone: BTreeSet<GroupId>,
    closed: BTreeSet<GroupId>,
    /// When each stream's kernels are done.
    kernels: BTreeMap<u64, Time>,
    exiting: bool,
}

impl Worker {
    pub fn new(script: Script) -> Self {
        let thread = |steps: &[Step]| Thread { steps: steps.to_vec().into(), ..Thread::default() };
        Self { threads: [thread(&script.main), thread(&script.second)], script, ..Self::default() }
    }

    fn say(&mut self, message: FromWorker) {
        self.outbox.push(Event::Worker(message));
    }

    pub fn has_closed(&self, group: GroupId) -> bool {
        self.exit.is_some() || self.closed.contains(&group)
    }

    /// As when its host loses power: it does nothing more, and closes nothing.
    pub fn freeze(&mut self) {
        self.threads.iter_mut().for_each(|thread| thread.busy_until = FOREVER);
    }

    pub fn usage(&self) -> Event {
        let Thread { busy_until, pause, .. } = self.threads[0];
        let busy = busy_until < FOREVER && pause.is_none();
        Event::Usage { busy, storing: pause == Some(Pause::Write) }
    }

    pub fn gpu_wait(&self) -> Option<GpuWait> {
        self.threads.iter().find_map(|thread| thread.gpu_wait)
    }

    pub fn stack_sample(&self) -> StackSample {
        let line = self.threads[0].steps.len() as u32;
        let function =
            if let Some(Pause::In(name)) = self.threads[0].pause { name } else { "main" };
        StackSample {
            stack: vec![Frame::new("train.py", line, function)],
            alone: !self.script.idle_thread && self.threads[1].steps.is_empty(),
            ..StackSample::default()
        }
    }

    /// Its line is the same in each step: 1 in Python, 2 in a pause, and 3 in a call.
    pub fn profile_sample(&self, now: Time) -> Vec<Frame> {
        let frame = |line, function| vec![Frame::new("train.py", line, function)];
        match self.threads[0].pause {
            _ if now >= self.threads[0].busy_until => frame(3, "main"),
            Some(Pause::In(function)) => frame(2, function),
            Some(_) => frame(2, "main"),
            None => frame(1, "main"),
        }
    }

    /// The next moment at which something here ends by itself.
    pub fn next_change(&self, now: Time) -> Option<Time> {
        let threads = self.threads.iter().map(|thread| thread.busy_until);
        let calls = self.open.iter().map(|index| &self.records[*index]);
        let calls = calls.map(|record| record.ends_at.unwrap_or(record.not_before));
        let times = threads.chain(calls).chain(self.kernels.values().copied());
        times.filter(|at| self.exit.is_none() && now < *at && *at < FOREVER).min()
    }

    pub fn set_progress(&mut self, now: Time, index: usize, progress: Progress) {
        let record = &mut self.records[index];
        record.status.progress = progress;
        record.started |= matches!(progress, Progress::Running | Progress::Posted);
        record.began_at = record.began_at.or((progress == Progress::Running).then_some(now));
        if progress == Progress::Done && record.status.stream.is_none() {
            let awaited = record.awaited_at;
            record.status.times =
                record.began_at.map(|began| CallTimes { began, awaited, ended: now });
        }
        let call = record.call;
        if !progress.is_open() {
            record.status.blocked = false;
            self.open.retain(|open| *open != index);
        }
        if progress == Progress::Failed {
            self.say(FromWorker::BackendError { call, text: "Connection closed by peer".into() });
        }
    }

    /// Takes the next step of a thread, unless it has to wait.
    pub fn step(&mut self, now: Time, thread: usize, program: &Program) -> bool {
        let mut started = self.threads[thread].started.iter().map(|index| &self.records[*index]);
        let calling = started.any(|record| record.status.progress == Progress::Calling);
        if calling || now < self.threads[thread].busy_until {
            return false;
        }
        self.threads[thread].pause = None;
        let stream = |group: GroupId| if program.one_stream && thread == 0 { 0 } else { group };
        let Some(step) = self.threads[thread].steps.pop_front() else {
            let is_done = self.threads[1].steps.is_empty() && self.snapshots.may_exit();
            return thread == 0 && is_done && self.end_script(program);
        };
        let done = match &step {
            Step::Wait => self.wait(now, thread, program),
            Step::Start(batch) => self.groups.contains_key(&batch[0].group),
            Step::Commit => self.snapshots.commit(self.records.len(), &mut self.outbox),
            _ => true,
        };
        match step {
            _ if !done => self.threads[thread].steps.push_front(step),
            Step::Commit if self.snapshots.is_at_last => self.die(Exit::PREEMPTED),
            Step::Wait | Step::Commit => {}
            Step::Form(id) => self.form(thread, program.group(id)),
            Step::Destroy(id) => {
                self.closed.insert(id);
                self.say(FromWorker::Destroyed(id, None));
            }
            Step::Python(time) => self.threads[thread].busy_until = now + time,
            Step::Pause(pause, time) => {
                (self.threads[thread].busy_until, self.threads[thread].pause) =
                    (now + time, Some(pause));
            }
            Step::Kernel(group, time) => {
                let done = self.kernels.entry(stream(group)).or_default();
                *done = now.max(*done) + time;
            }
            Step::Start(batch) => {
                let first = self.records.len();
                for request in batch {
                    let on_gpu = program.group(request.group).on_gpu;
                    self.start(thread, request, first, on_gpu.then(|| stream(request.group)));
                }
            }
            Step::Say(FromWorker::Group(group)) => self.add_group(group),
            Step::Say(message) => self.say(message),
            Step::Exit(exit) => self.die(exit),
        }
        done
    }

    fn end_script(&mut self, program: &Program) -> bool {
        let steps = [
            Step::Say(FromWorker::Exiting),
            Step::Python(program.shutdown),
            Step::Exit(Exit::SUCCESS),
        ];
        self.threads[0].steps.extend(steps);
        !std::mem::replace(&mut self.exiting, true)
    }

    fn add_group(&mut self, group: Group) {
        self.groups.insert(group.id, group.clone());
        self.say(FromWorker::Group(group));
    }

    fn form(&mut self, thread: usize, group: &Group) {
        let id = FORMING + group.id;
        self.add_group(Group { id, on_gpu: false, ..group.clone() });
        let op = if group.name.is_empty() { Op::InitProcessGroup } else { Op::NewGroup };
        let signature = Signature::bare(op);
        let request = Request { group: id, route: Route::All, signature, takes: ms(0) };
        self.start(thread, request, self.records.len(), None);
        self.threads[thread].steps.push_front(Step::Say(FromWorker::Group(group.clone())));
    }

    fn start(&mut self, thread: usize, request: Request, batch: usize, stream: Option<u64>) {
        let Request { group, route, signature, .. } = request;
        let numbered = match route {
            Route::All => true,
            Route::Pair { tag, .. } => NUMBERED_TAGS.contains(&tag),
            Route::AnySource { .. } => {
                self.receives_from_anyone.insert(group);
                false
            }
        };
        let opaque = signature.op == Op::Recv && self.receives_from_anyone.contains(&group);
        let channel = Channel { group, route };
        let (seq, digest) = self.channels.entry(channel).or_insert((0, FIRST_DIGEST));
        *seq += 1;
        *digest = if numbered && !opaque { signature.digest_after(*digest) } else { NO_DIGEST };
        let (index, place) = (self.records.len(), CallPosition { channel, seq: *seq });
        let position = if numbered { place } else { CallPosition { channel, seq: UNNUMBERED } };
        let call_id = index as u64 + 1;
        self.records.push(Record {
            call: Call {
                call_id,
                position,
                signature,
                digest: *digest,
                splits: Default::default(),
                site: 0,
                limit: None,
            },
            status: Status { stream, ..Progress::Calling.into() },
            request,
            place,
            batch,
            not_before: stream
                .and_then(|stream| self.kernels.get(&stream).copied())
                .unwrap_or_default(),
            started: false,
            ends_at: None,
            began_at: None,
            awaited_at: None,
        });
        self.open.push(index);
        self.threads[thread].started.push_back(index);
    }

    /// Waits for Gloo's calls one by one, and then for the GPU.
    fn wait(&mut self, now: Time, thread: usize, program: &Program) -> bool {
        let Thread { started, gpu_wait, .. } = &mut self.threads[thread];
        started.retain(|index| self.records[*index].status.progress != Progress::Done);
        if let Some(&index) =
            started.iter().find(|open| self.records[**open].status.stream.is_none())
        {
            let Record { status, began_at, awaited_at, .. } = &mut self.records[index];
            awaited_at.get_or_insert(now);
            status.blocked = status.progress.is_open();
            if status.progress == Progress::Posted {
                (status.progress, *began_at) = (Progress::Running, Some(now));
            }
            return false;
        }
        let computing = thread == 0 && self.kernels.values().any(|done| now < *done);
        *gpu_wait = match started.front() {
            None if !computing => None,
            _ if thread == 0 && !program.one_stream => Some(GpuWait::Device),
            first => {
                let stream = first.and_then(|index| self.records[*index].status.stream);
                Some(GpuWait::Stream(stream.unwrap_or_default()))
            }
        };
        gpu_wait.is_none()
    }

    /// Cancels the open calls, and runs the handler unless the main thread is stuck.
    pub fn fault(&mut self, now: Time, number: u32, raises: bool) {
        self.say(FromWorker::CallbacksDone);
        if !raises {
            return;
        }
        for index in std::mem::take(&mut self.open) {
            self.records[index].status.cancelled = true;
        }
        self.closed.extend(self.groups.keys());
        self.say(FromWorker::Armed);
        let in_kernel = self.kernels.values().any(|done| *done >= FOREVER);
        if self.exiting || in_kernel || self.threads[0].busy_until >= FOREVER {
            self.threads[0].busy_until =
                if self.exiting { self.threads[0].busy_until } else { FOREVER };
            return;
        }
        self.snapshots.stop_waiting(&mut self.outbox);
        let uncaught = vec![Step::Say(FromWorker::Exiting), Step::Exit(Exit::Status(1))];
        let handler = self.script.handlers.get(number as usize).cloned().unwrap_or(uncaught);
        let steps = [Step::Say(FromWorker::Delivered)].into_iter().chain(handler).collect();
        let main = Thread { steps, busy_until: now + ms(2), ..Thread::default() };
        self.threads = [main, Thread::default()];
    }

    pub fn die(&mut self, exit: Exit) {
        if self.exit.is_none() {
            self.exit = Some(exit);
            self.outbox.push(Event::Dying { exit: Some(exit), out_of_memory: false });
            self.outbox.push(Event::Reaped { exit, out_of_memory: false });
        }
    }
}
