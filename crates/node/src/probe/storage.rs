//! RUNSC_EPHEMERAL_ENFORCEMENT_SELF_TEST: a root takes writes up to its limit and no further, and loses none.

use base::{Fault, blocking, quantity::format_bytes};
use guest::exercise::{Outcome, Step};
use model::{
    capability::Finding,
    sandbox::{Amounts, Request},
};

use super::{
    provider::Context,
    trial::{self, CHECK_RUNSC},
};

const LIMIT: usize = 4 << 20;
/// More files than the limit has blocks, if each had only one.
const TOO_MANY_FILES: usize = LIMIT / 4096 + 1;

pub async fn test(context: &Context) -> Finding {
    let limits = Amounts { storage_bytes: Some(LIMIT as u64), ..Amounts::default() };
    let steps = [
        Step::Link("/linked".into()),
        Step::Fill("/within".into(), LIMIT / 2),
        Step::Fill("/beyond".into(), 2 * LIMIT),
        Step::Fill("/tmp/beyond".into(), 2 * LIMIT),
        Step::Create("/files".into(), TOO_MANY_FILES),
    ];
    loop {
        let outcomes = match trial::run(context, Request { limits, ..Request::default() }, &steps).await {
            Ok(trial) => trial.outcomes,
            Err(finding) => return finding,
        };
        let machine = context.machine.clone();
        match outcomes.split_first() {
            Some((Outcome::Reply(found), rest)) if found == b"123" => return judge(rest),
            // From now on that build is run in a way that is slower, and this shows whether it is right.
            Some((Outcome::Reply(_), _))
                if blocking(move || machine.runtime.note_split_hard_links()).await => {}
            Some((Outcome::Reply(_), _)) => {
                let mend = "install a current gVisor";
                return Finding::Disproven(Fault::new(
                    "this runsc loses writes that go through a hard link",
                    mend,
                ));
            }
            _ => return failure(&outcomes),
        }
    }
}

fn size(bytes: usize) -> String {
    format_bytes(bytes as u64)
}

fn failure(outcomes: &[Outcome]) -> Finding {
    let steps: Vec<String> = outcomes.iter().map(Outcome::to_string).collect();
    let seen = format!(
        "a root of {} did not fill up as it should; the steps gave: {}",
        size(LIMIT),
        steps.join(", ")
    );
    Finding::Disproven(Fault::new(seen, CHECK_RUNSC))
}

fn judge(outcomes: &[Outcome]) -> Finding {
    let near_the_limit = |bytes: &usize| (LIMIT * 85 / 100..=LIMIT).contains(bytes);
    let seen = match outcomes {
        [Outcome::Done, Outcome::Full(root), Outcome::Full(tmp), Outcome::Full(files)]
            if near_the_limit(root) && near_the_limit(tmp) =>
        {
            return Finding::Proven(format!(
                "a {} root was full at {} or {files} files",
                size(LIMIT),
                size(*root)
            ));
        }
        [Outcome::Done, Outcome::Done, ..] => {
            format!("a sandbox wrote {} to / under a limit of {}", size(2 * LIMIT), size(LIMIT))
        }
        [Outcome::Done, _, Outcome::Done, ..] => {
            format!("writes to /tmp do not count toward the limit of {}", size(LIMIT))
        }
        [Outcome::Done, _, _, Outcome::Done] => "empty files do not count toward the storage limit".into(),
        other => return failure(other),
    };
    Finding::Disproven(Fault::new(seen, CHECK_RUNSC))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_one_wrong_step_disproves_it() {
        let good = [Outcome::Done, Outcome::Full(LIMIT), Outcome::Full(LIMIT * 9 / 10), Outcome::Full(500)];
        assert!(matches!(judge(&good), Finding::Proven(_)));
        for (step, wrong) in [
            (0, Outcome::Full(1)),
            (1, Outcome::Done),
            (1, Outcome::Full(LIMIT / 2)),
            (2, Outcome::Full(LIMIT + 1)),
            (3, Outcome::Done),
        ] {
            let mut outcomes = good.clone();
            outcomes[step] = wrong;
            assert!(matches!(judge(&outcomes), Finding::Disproven(_)), "{outcomes:?}");
        }
    }
}
