//! `rankwatch restart`: asks a keeper on this host, and says what comes of it.

use std::io::{self, Write};
use std::time::Duration;

use rankwatch_core::protocol::restart::RestartNews;
use rankwatch_core::types::text::printable;
use rankwatch_keeper::StatusSocket;

const RETRY: Duration = Duration::from_millis(250);

/// Says whether the script, as it now is, has made a commit or come to its end.
pub fn restart(keepers: &[StatusSocket], resume_anyway: bool) -> Result<bool, String> {
    let job = keepers.first().map(|keeper| &*keeper.greeting.job).unwrap_or_default();
    let (mut waits_for, mut has_restarted) = (None, false);
    'asking: loop {
        let Some(answers) = keepers.iter().find_map(|keeper| keeper.restart(resume_anyway).ok())
        else {
            return Err(format!("job {job} has ended, changed its hosts, or does not answer"));
        };
        for news in answers {
            match news {
                RestartNews::Refused(why) => {
                    return Err(format!("job {job} goes on as it is: {}", printable(&why)));
                }
                RestartNews::NotYet(why) => {
                    if waits_for.as_ref() != Some(&why) {
                        say(&format!("Waiting for job {job}: {why}."));
                    }
                    waits_for = Some(why);
                    std::thread::sleep(RETRY);
                    continue 'asking;
                }
                RestartNews::Accepted => say(&format!("Job {job} stops at its next commit.")),
                RestartNews::Restarting(commit) => {
                    has_restarted = true;
                    let place = commit.map(|commit| format!(" from commit {commit}"));
                    say(&format!("The script starts again{}.", place.unwrap_or_default()));
                }
                RestartNews::Committed => {
                    say("It has made its first commit.");
                    return Ok(true);
                }
                RestartNews::Ended { has_succeeded: true } if has_restarted => {
                    say("It has finished.");
                    return Ok(true);
                }
                RestartNews::Failed(text) => {
                    return fail(&format!("the script has failed before its first commit: {text}"));
                }
                RestartNews::Ended { .. } if has_restarted => {
                    return fail("the job has ended before the script's first commit");
                }
                RestartNews::Ended { .. } => return fail("the job has ended before its restart"),
            }
        }
        return fail(
            "the job's keeper has gone, or its hosts have changed: see `rankwatch status`",
        );
    }
}

/// The restart goes on if nobody reads this.
fn say(text: &str) {
    _ = writeln!(io::stdout(), "{}", printable(text));
}

fn fail(text: &str) -> Result<bool, String> {
    rankwatch_keeper::say(&text.lines().map(printable).collect::<Vec<_>>());
    Ok(false)
}
