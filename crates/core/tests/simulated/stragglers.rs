//! Jobs with a slow rank, and the healthy ones that look most like them.

use fastrand::Rng;
use rankwatch_core::Time;
use rankwatch_core::detect::stragglers::Straggler;
use rankwatch_core::types::call::{GroupId, Op, Route};
use rankwatch_core::types::cause::Exit;
use rankwatch_core::types::ranks::{Rank, RankSet};

use crate::cluster::Cluster;
use crate::directed::{GLOO, NCCL, all_reduce, job, seconds};
use crate::program::{Pause, Program, Request, Step, ms};

const RANKS: u32 = 4;

fn add_steps(program: &mut Program, steps: u32, mut step: impl FnMut(Rank, u32) -> Vec<Step>) {
    for rank in 0..program.world_size() {
        for number in 0..steps {
            program.script(rank).main.extend(step(rank, number));
        }
    }
}

/// Each step has `work`, with 2% of noise, then what `more` adds, and then an all_reduce.
fn training(on_gpu: bool, work: Time, more: impl Fn(Rank, u32) -> Vec<Step>) -> Program {
    let (mut program, mut random) = (job(RANKS, on_gpu), Rng::with_seed(1));
    add_steps(&mut program, 260, |rank, number| {
        let work = Step::Python(work.mul_f64(0.99 + random.f64() * 0.02));
        [vec![work], more(rank, number), all_reduce(0).to_vec()].concat()
    });
    program
}

fn pause(is_due: bool, function: &'static str, time: Time) -> Vec<Step> {
    Vec::from_iter(is_due.then_some(Step::Pause(Pause::In(function), time)))
}

fn add_group(program: &mut Program, ranks: &[Rank], on_gpu: bool) -> GroupId {
    let group = program.add_group(RankSet::from_iter(ranks.iter().copied()), on_gpu);
    ranks.iter().for_each(|rank| program.script(*rank).main.push(Step::Form(group)));
    group
}

fn start(group: GroupId, op: Op, count: u64) -> Step {
    Step::Start(vec![Request::new(group, Route::All, op, count)])
}

fn named_in(program: &Program) -> Vec<(Time, Straggler)> {
    let mut cluster = Cluster::new(program, 0);
    cluster.run_until(seconds(3600));
    assert!(cluster.exits().iter().all(|exit| *exit == Some(Exit::SUCCESS)));
    cluster.stragglers
}

fn ranks_named_in(program: &Program) -> Vec<Rank> {
    named_in(program).iter().map(|(_, straggler)| straggler.rank).collect()
}

#[test]
fn a_rank_that_is_a_tenth_slower_is_named_once_within_100_steps() {
    let cases = [(GLOO, 20), (GLOO, 100), (GLOO, 1000), (NCCL, 100), (NCCL, 700)];
    for (on_gpu, work) in cases.map(|(on_gpu, work)| (on_gpu, ms(work))) {
        for (slow, from) in [(0, 0), (3, 37), (1, 111)] {
            let more = |rank, step| pause(rank == slow && step >= from, "augment", work / 10);
            let named = named_in(&training(on_gpu, work, more));
            let [(at, straggler)] = &named[..] else { panic!("{work:?}, {from}: {named:?}") };
            let steps = (*at - (work + ms(1)) * from).div_duration_f32(work * 11 / 10 + ms(1));
            println!("GPU {on_gpu}, {work:?}: after {steps:.0} steps, {}", straggler.summary);
            assert!(steps <= 100.0 && (0.07..0.11).contains(&straggler.cost));
            assert_eq!((straggler.rank, &straggler.host), (slow, &format!("host-{}", slow / 2)));
            assert_eq!(straggler.line.as_deref(), Some("train.py:2 in augment"));
        }
    }
}

#[test]
fn a_rank_that_logs_or_saves_is_not() {
    // Where that is seldom, the function's name does not matter.
    let habits = [
        (2, "work", 50),
        (10, "work", 300),
        (50, "work", 5000),
        (1, "log_metrics", 10),
        (1, "save_checkpoint", 400),
    ];
    for on_gpu in [GLOO, NCCL] {
        for (every, function, time) in habits {
            let more = |rank, step: u32| {
                let is_due = step.is_multiple_of(every);
                let barrier = Vec::from_iter(is_due.then(|| start(0, Op::Barrier, 1)));
                [pause(is_due && rank == 0, function, ms(time)), barrier, vec![Step::Wait]].concat()
            };
            let named = named_in(&training(on_gpu, ms(100), more));
            assert!(named.is_empty(), "{every}, {function}: {named:?}");
        }
    }
}

#[test]
fn nor_is_one_that_is_slow_by_little_or_for_a_while_or_in_turn_or_whose_peer_is_quick() {
    let cases: [fn(Rank, u32) -> Vec<Step>; 5] = [
        |rank, _| pause(rank == 2, "work", ms(3)),
        |rank, step| pause(rank == 2 && (50..85).contains(&step), "work", ms(100)),
        |rank, step| pause(rank == step / 15 % RANKS, "work", ms(100)),
        |rank, step| pause(true, "work", ms(Rng::with_seed((rank + step * 9).into()).u64(..200))),
        |rank, _| pause(rank != 2, "work", ms(50)),
    ];
    for (index, more) in cases.into_iter().enumerate() {
        for on_gpu in [GLOO, NCCL] {
            let named = named_in(&training(on_gpu, ms(100), more));
            assert!(named.is_empty(), "{index}: {named:?}");
        }
    }
}

#[test]
fn of_a_slow_host_one_rank_is_named_and_a_slower_one_later_too() {
    let more = |rank, step| {
        [pause(rank >= 2, "work", ms(20)), pause(rank == 0 && step > 150, "work", ms(90))].concat()
    };
    assert!(matches!(ranks_named_in(&training(GLOO, ms(100), more))[..], [2 | 3, 0]));
}

#[test]
fn a_rank_that_waits_for_the_straggler_in_another_group_is_not_named() {
    let mut program = job(RANKS, GLOO);
    let tensor = [[0, 1], [2, 3]].map(|ranks| add_group(&mut program, &ranks, GLOO));
    let data = [[0, 2], [1, 3]].map(|ranks| add_group(&mut program, &ranks, GLOO));
    add_steps(&mut program, 200, |rank, _| {
        let work = Step::Python(ms(if rank == 3 { 24 } else { 20 }));
        let layer = [work, start(tensor[rank as usize / 2], Op::AllReduce, 4096), Step::Wait];
        let layers = std::iter::repeat_n(layer, 4).flatten();
        layers.chain([start(data[rank as usize % 2], Op::AllReduce, 9000), Step::Wait]).collect()
    });
    assert_eq!(ranks_named_in(&program), [3]);
}

#[test]
fn stages_with_more_work_than_others_are_no_stragglers() {
    let mut program = job(RANKS, GLOO);
    let stages = [[0, 1], [2, 3]].map(|ranks| add_group(&mut program, &ranks, GLOO));
    add_steps(&mut program, 200, |rank, _| {
        let (stage, work) = (stages[rank as usize / 2], ms(if rank < 2 { 50 } else { 90 }));
        let calls = [start(stage, Op::AllReduce, 9000), start(0, Op::AllReduce, 1)];
        [Step::Python(work), calls[0].clone(), Step::Wait, calls[1].clone(), Step::Wait].to_vec()
    });
    assert!(ranks_named_in(&program).is_empty());
}

/// Each bucket's all_reduce waits for the same delay, beside the backward pass.
#[test]
fn calls_that_overlap_with_the_work_do_not_multiply_a_delay() {
    for on_gpu in [GLOO, NCCL] {
        for (delay, expected) in [(ms(8), vec![]), (ms(60), vec![1])] {
            let mut program = job(2, on_gpu);
            let buckets = add_group(&mut program, &[0, 1], on_gpu);
            add_steps(&mut program, 180, |rank, _| {
                let bucket = |count| [Step::Python(ms(20)), start(buckets, Op::AllReduce, count)];
                let counts = [5000].into_iter().chain([9000; 19]);
                let backward = counts.flat_map(bucket).chain([Step::Wait]).collect();
                [pause(rank == 1, "load", delay), backward].concat()
            });
            let named = named_in(&program);
            assert_eq!(Vec::from_iter(named.iter().map(|(_, found)| found.rank)), expected);
            assert!(named.iter().all(|(_, found)| (0.08..0.14).contains(&found.cost)), "{named:?}");
        }
    }
}
