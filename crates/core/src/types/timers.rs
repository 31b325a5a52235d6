//! Every fixed duration of the core. Those that users set are in `JobConfig`.

use std::time::Duration;

// Polling

/// How often `Node::poll` is due while nothing happens.
pub const TICK: Duration = Duration::from_millis(50);
/// And while a query is under way.
pub const BUSY_TICK: Duration = Duration::from_millis(10);
/// And while the worker is still to be told of a fault, or is copying a commit.
pub const URGENT_TICK: Duration = Duration::from_millis(1);

// Links

/// How often a keeper tells its neighbours that it is there.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
/// A neighbour that has been silent for this long neither leads nor is waited for.
pub const LINK_QUIET: Duration = Duration::from_millis(1500);
/// An outage begins up to a heartbeat after the last word, and ends a redial before the next.
pub const OUTAGE_MARGIN: Duration = Duration::from_millis(500);
/// How far apart the keepers of one host fall silent.
pub const HOST_SILENCE_SPREAD: Duration = Duration::from_millis(300);
/// How often a rank sends its digests to the next member of each group.
pub const TALLY_INTERVAL: Duration = Duration::from_millis(100);
/// How long a link may take to form, once its rank is known to have joined.
pub const LINK_TIMEOUT: Duration = Duration::from_secs(5);

// Queries

/// How long the leader waits for the whole job.
pub const QUERY_TIMEOUT: Duration = Duration::from_millis(2000);
/// Each hop gives up this much earlier than its parent, so that a part of an answer gets back.
pub const QUERY_HOP_MARGIN: Duration = Duration::from_millis(30);
/// How often a node asks again while something stays wrong.
pub const QUERY_RETRY: Duration = Duration::from_millis(1000);
/// How often queries may find nothing. In a large job, some rank is always beginning to wait.
pub const IDLE_QUERY_INTERVAL: Duration = Duration::from_millis(200);
/// So much of that pace can be saved up, so that a small job never waits for it.
pub const IDLE_QUERY_BURST: Duration = Duration::from_secs(4);
/// How long after its last query a leader is expected to lead the next.
pub const LEADER_LEASE: Duration = Duration::from_millis(1500);
/// How long a query waits for this worker's stack.
pub const STACK_SAMPLE_TIMEOUT: Duration = Duration::from_millis(1200);
/// How long a query waits for this worker to cancel.
pub const CANCEL_TIMEOUT: Duration = Duration::from_millis(50);
/// Ranks that differ in a legal way at every step ask no more often than this.
pub const DISPUTE_INTERVAL: Duration = Duration::from_secs(1);

// Diagnosis

/// A call that makes no progress for this long is worth a query.
pub const CALL_STALLED: Duration = Duration::from_millis(200);
/// The pause before a query that waits for something to settle.
pub const FOLLOW_UP_DELAY: Duration = Duration::from_millis(50);
/// How long the other members get to cast their vote in a mismatch.
pub const MISMATCH_VOTE_TIMEOUT: Duration = Duration::from_millis(700);
/// How long a backend error waits for a better explanation.
pub const BACKEND_ERROR_DELAY: Duration = Duration::from_millis(300);
/// How long a call that has no number must go on waiting for a rank that has left.
pub const DEPARTURE_DELAY: Duration = Duration::from_millis(500);
/// How long a rank that others need may take to give its exit status.
pub const EXIT_STATUS_TIMEOUT: Duration = Duration::from_millis(1200);
/// The same, where that status is likely to make it `died` and not `left`.
pub const FAILING_EXIT_STATUS_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a verdict waits for stacks.
pub const EVIDENCE_TIMEOUT: Duration = Duration::from_millis(1500);
/// How long a cycle that another thread might break is left alone.
pub const DEADLOCK_RECHECK: Duration = Duration::from_millis(500);
/// How long finished ranks wait for ranks that have never joined.
pub const LATECOMER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long they wait for keepers that do not answer, if those never count as unreachable.
pub const SILENT_KEEPER_TIMEOUT: Duration = Duration::from_secs(60);
/// Ranks often start some seconds apart, and looking at one slows its start.
pub const MAX_LATECOMER_INTERVAL: Duration = Duration::from_secs(10);
pub const MIN_LATECOMER_INTERVAL: Duration = Duration::from_millis(500);

// Idle jobs

/// The kernel counts CPU time in hundredths of a second, so a shorter window says little.
pub const MIN_USAGE_WINDOW: Duration = Duration::from_secs(1);
pub const MAX_USAGE_WINDOW: Duration = Duration::from_secs(10);
/// torch's default, for a job that has no group to take a timeout from.
pub const DEFAULT_GROUP_TIMEOUT: Duration = Duration::from_secs(1800);
/// A phase that has worked past its timeout is not stuck the moment that it sleeps.
pub const PHASE_IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// The least that `--timeout auto` allows. With the time to measure it, this is under a minute.
pub const MIN_AUTO_TIMEOUT: Duration = Duration::from_secs(40);
/// How often it looks at the stacks of a job that stands still.
pub const STANDSTILL_LOOK_INTERVAL: Duration = Duration::from_secs(5);
/// How often a keeper notes whether its worker waits in a call, for `rankwatch status`.
pub const WAIT_SAMPLE_INTERVAL: Duration = Duration::from_millis(45);

// Stragglers

/// How often at most the ranks' waits are compared.
pub const MIN_WAITS_INTERVAL: Duration = Duration::from_millis(400);
/// And in a large job, whose every rank adds to the reply.
pub const WAITS_INTERVAL_PER_RANK: Duration = Duration::from_millis(2);
/// How often at most a keeper samples the calls on a GPU, or its worker's stack.
pub const MIN_SAMPLE_INTERVAL: Duration = Duration::from_millis(4);
/// A shorter step on a GPU gets too few samples.
pub const SHORTEST_GPU_STEP: Duration = Duration::from_millis(40);
/// For how long a GPU's calls that may overlap with other work are left out, once steps are found.
pub const FIRST_GPU_STEPS: Duration = Duration::from_secs(30);

// The history

/// How long the history goes without an entry: half of the job's age, within these limits.
pub const MIN_PROGRESS_INTERVAL: Duration = Duration::from_secs(5);
pub const MAX_PROGRESS_INTERVAL: Duration = Duration::from_secs(60);

// The worker and its faults

/// A heartbeat that is this late counts as stopped.
pub const HEARTBEAT_STOPPED: Duration = Duration::from_millis(500);
/// For how long after a stop signal the end of a worker is put down to it.
pub const STOP_SIGNAL_WINDOW: Duration = Duration::from_secs(60);
/// How long the end of a stopped worker is kept back, for the signal to reach the other ranks.
pub const STOP_SIGNAL_DELAY: Duration = Duration::from_millis(100);
/// How long a NaN in a replica is kept back, for the other ranks to show whether they have it.
pub const NON_FINITE_DELAY: Duration = Duration::from_millis(250);
/// How long an abort is kept back, for a query to find a mismatch behind it.
pub const ABORT_DELAY: Duration = Duration::from_millis(30);
/// The same, where that takes the split sizes of ranks that may not have arrived yet.
pub const ALL_TO_ALL_ABORT_DELAY: Duration = Duration::from_millis(700);
/// Failures that are further apart did not happen together.
pub const JOINT_FAILURE_WINDOW: Duration = Duration::from_secs(2);
/// How long a call that the culprit has finished gets to finish here.
pub const FINISH_CALL_TIMEOUT: Duration = Duration::from_millis(40);
/// The time between SIGTERM and SIGKILL, unless the grace is shorter.
pub const KILL_DELAY: Duration = Duration::from_secs(5);
/// How long a keeper that may not hold the launcher back waits for a verdict.
pub const VERDICT_TIMEOUT: Duration = Duration::from_secs(2);

// Commits, saves and restarts

/// How long a commit may wait, in a job that has made no call to take a timeout from.
pub const DEFAULT_COMMIT_TIMEOUT: Duration = Duration::from_secs(1800);
/// How long an exiting worker waits for the other ranks to make its last commit too.
pub const LAST_COMMIT_TIMEOUT: Duration = Duration::from_secs(60);
/// Once an offload has taken this long, the workers wait for the hosts to catch up.
pub const LONGEST_LAG: Duration = Duration::from_secs(20);
/// Between two offloads. A script's end, and an allocation that needs their room, wait this out.
pub const LONGEST_BUS_REST: Duration = Duration::from_secs(2);
/// A file system that hangs must not keep the job from ending.
pub const SAVE_TIMEOUT: Duration = Duration::from_secs(3600);
/// A script that has made no `State` by then probably has none.
pub const NO_STATE_WARNING_DELAY: Duration = Duration::from_secs(1800);
/// A job that no commit has stopped so long after SIGTERM handles the signal itself, and goes on.
pub const SIGTERM_WINDOW: Duration = Duration::from_secs(60);
/// A launcher that waits this long after SIGTERM leaves time to reach a commit.
pub const LONG_NOTICE: Duration = Duration::from_secs(20);
/// How long a job with no state folder waits for an edited script that has failed to be mended.
pub const MENDING_TIMEOUT: Duration = Duration::from_secs(600);
/// This long with commits and no fault gives one restart back.
pub const RESTART_EARNED: Duration = Duration::from_secs(3600);
/// How long a keeper that does not answer is waited for, if it never counts as unreachable.
pub const RESTART_KEEPER_TIMEOUT: Duration = Duration::from_secs(60);
