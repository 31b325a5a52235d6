//! `rankwatch status`: asks a keeper on this host what the whole job is doing.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use rankwatch_core::protocol::status::{Cohort, Standbys, Status};
use rankwatch_core::types::duration;
use rankwatch_core::types::stack;
use rankwatch_core::types::text::{clip, printable};
use rankwatch_keeper::StatusSocket;

const REFRESH: Duration = Duration::from_secs(1);
const CLEAR: &str = "\x1b[H\x1b[2J";
const MOST_COHORTS: usize = 12;
const MOST_CALLERS: usize = 3;
const MOST_HOSTS: usize = 4;
const MOST_PIDS: usize = 8;

pub fn show(job: Option<&str>, json: bool) -> Result<(), String> {
    let keepers = find(job)?;
    let ask = || keepers.iter().find_map(|keeper| keeper.status().ok());
    let mut status = ask().ok_or("the job's keepers on this host do not answer")?;
    let print = |text: String| io::stdout().write_all(text.as_bytes()).is_ok();
    if json {
        print(serde_json::to_string(&status).map_err(|error| error.to_string())? + "\n");
    } else if !io::stdout().is_terminal()
        || std::env::var_os("TERM").is_some_and(|term| term == "dumb")
    {
        print(render(&status));
    } else {
        while print(format!("{CLEAR}{}", render(&status))) {
            std::thread::sleep(REFRESH);
            let Some(newer) = ask() else {
                print("\nThe job has ended, or no longer answers.\n".to_owned());
                break;
            };
            status = newer;
        }
    }
    Ok(())
}

/// The keepers of the one job whose name begins with `wanted`, lowest rank first.
pub fn find(wanted: Option<&str>) -> Result<Vec<StatusSocket>, String> {
    let (keepers, silent) =
        StatusSocket::all().map_err(|error| format!("cannot look for jobs: {error}"))?;
    let mut jobs: BTreeMap<String, Vec<StatusSocket>> = BTreeMap::new();
    for keeper in keepers {
        jobs.entry(keeper.greeting.job.clone()).or_default().push(keeper);
    }
    let mut listing = String::new();
    for (job, keepers) in &mut jobs {
        keepers.sort_by_key(|keeper| (!keeper.greeting.joined, keeper.greeting.rank));
        let greeting = &keepers[0].greeting;
        let size = if greeting.joined { "world size" } else { "not yet joined, world size" };
        let command = clip(&printable(&greeting.command), 200);
        listing += &format!("\n  {job}  {size} {}  {command}", greeting.world_size);
    }
    jobs.retain(|job, _| wanted.is_none_or(|wanted| job.starts_with(wanted)));
    match (jobs.pop_first(), jobs.is_empty()) {
        (Some((_, keepers)), true) => Ok(keepers),
        (Some(_), false) => Err(format!("several jobs run here, so name one:{listing}")),
        (None, _) if !listing.is_empty() => {
            Err(format!("no job here is named {}. These run:{listing}", wanted.unwrap_or_default()))
        }
        (None, _) if silent > 0 => Err("the keepers on this host do not answer".to_owned()),
        (None, _) => Err("you have no job on this host: ask where one of its ranks runs, as the \
                          same user and in the same container"
            .to_owned()),
    }
}

fn render(status: &Status) -> String {
    let Status { job, attempt, world_size, .. } = status;
    let mut lines = vec![format!("Job {job}, attempt {attempt}, world size {world_size}")];
    lines.extend(progress(status));
    lines.extend(status.fault.iter().map(|fault| format!("Fault: {fault}")));
    if !status.late.is_empty() {
        lines.push(format!("Late step after step: {}", status.late));
    }
    for cohort in status.cohorts.iter().take(MOST_COHORTS) {
        lines.push(String::new());
        describe(cohort, &mut lines);
    }
    if let Some(more @ 1..) = status.cohorts.len().checked_sub(MOST_COHORTS) {
        lines.extend([String::new(), format!("And {more} more cohorts, which --json shows.")]);
    }
    lines.iter().map(|line| printable(line) + "\n").collect()
}

fn progress(status: &Status) -> Vec<String> {
    let show = |seconds| duration::show(Duration::try_from_secs_f64(seconds).unwrap_or_default());
    let mut lines = Vec::new();
    if let Some(commit) = status.commit {
        let rate = status.commit_rate.map(|rate| match rate >= 1.0 {
            true => format!(", {rate:.1} a second"),
            false => format!(", one every {}", show(1.0 / rate)),
        });
        let age = status.commit_age.map(|age| format!(", the last {} ago", show(age)));
        let (rate, age) = (rate.unwrap_or_default(), age.unwrap_or_default());
        lines.push(format!("Commits: {commit}{rate}{age}"));
        let age = status.save_age.map(|age| format!("{} ago", show(age)));
        lines.push(format!("Last save: {}", age.as_deref().unwrap_or("none")));
    }
    let lags = [("Host memory", status.host_lag), ("Copies on other hosts", status.copy_lag)];
    lines.extend(lags.into_iter().filter_map(|(what, lag)| {
        let commits = if lag? == 1 { "commit" } else { "commits" };
        Some(format!("{what}: {} {commits} behind", lag?))
    }));
    if status.restarts_allowed > 0 {
        let Status { restarts_used, restarts_allowed, .. } = status;
        lines.push(format!("Restarts used: {restarts_used} of {restarts_allowed}"));
    }
    if let Some(Standbys { ranks, most }) = &status.standbys {
        lines.push(format!("Standbys wait in State() on {ranks}, each with up to {most}"));
    }
    lines
}

/// Reads "node4, pids 311 312", for each of the first hosts.
fn places(cohort: &Cohort) -> Vec<String> {
    let place = |host: &String| {
        let here = cohort.workers.iter().filter(|worker| worker.host == *host);
        let pids: Vec<_> = here.filter_map(|worker| Some(worker.pid?.to_string())).collect();
        match pids.len() {
            0 => host.clone(),
            1 => format!("{host}, pid {}", pids[0]),
            2..=MOST_PIDS => format!("{host}, pids {}", pids.join(" ")),
            _ => format!("{host}, pids {} ...", pids[..MOST_PIDS].join(" ")),
        }
    };
    let mut places: Vec<_> = cohort.hosts.iter().take(MOST_HOSTS).map(place).collect();
    if let Some(more @ 1..) = cohort.hosts.len().checked_sub(MOST_HOSTS) {
        places.push(format!("and {more} more, which --json shows"));
    }
    places
}

fn describe(cohort: &Cohort, lines: &mut Vec<String>) {
    lines.push(format!("{}: {}", cohort.ranks, cohort.doing));
    let labels = ["on"].into_iter().chain([""; MOST_HOSTS]);
    lines.extend(labels.zip(places(cohort)).map(|(label, place)| format!("  {label:11}{place}")));
    let wait = Duration::try_from_secs_f64(cohort.wait).ok().filter(|wait| wait.as_millis() > 0);
    let own = cohort.stack.iter().rev().filter(|frame| !stack::is_library(&frame.file));
    let inside = cohort.stack.last().filter(|frame| stack::is_library(&frame.file));
    let facts = [
        ("collective", cohort.collective.clone()),
        ("phase", cohort.phase.clone()),
        ("wait", wait.map(duration::show)),
        ("inside", inside.map(ToString::to_string)),
    ];
    let labels = ["at"].into_iter().chain(["from"; MOST_CALLERS]);
    let facts = facts.into_iter().chain(labels.zip(own.map(|frame| Some(frame.to_string()))));
    lines.extend(facts.filter_map(|(label, text)| Some(format!("  {label:11}{}", text?))));
}
