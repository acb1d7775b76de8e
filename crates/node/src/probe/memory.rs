//! RUNSC_MEMORY_ENFORCEMENT_SELF_TEST: memory within the limit can be used, and more cannot.

use base::Fault;
use guest::exercise::{Outcome, Step};
use model::{
    capability::Finding,
    sandbox::{Amounts, Diagnostic, Request},
};

use super::{
    provider::Context,
    trial::{self, CHECK_RUNSC, Trial},
};

/// Within the smallest reserve. The steps are small too, in case the limit does nothing.
pub const LIMIT_MIB: usize = 96;
const WITHIN_MIB: usize = 16;
pub const BEYOND_MIB: usize = 160;

pub async fn test(context: &Context) -> Finding {
    let limits = Amounts { memory_bytes: Some((LIMIT_MIB as u64) << 20), ..Amounts::default() };
    let request = Request { read_only: true, limits, ..Request::default() };
    let steps = [Step::Touch(WITHIN_MIB << 20), Step::Touch(BEYOND_MIB << 20)];
    trial::run(context, request, &steps).await.map_or_else(|finding| finding, |trial| judge(&trial))
}

fn judge(Trial { outcomes, ending }: &Trial) -> Finding {
    let seen = match (&outcomes[..], ending.diagnostic) {
        ([Outcome::Done], Some(Diagnostic::MemoryLimitExceeded)) => {
            return Finding::Proven(format!(
                "under {LIMIT_MIB} MiB, {WITHIN_MIB} MiB ran and {BEYOND_MIB} MiB was killed"
            ));
        }
        ([Outcome::Done, Outcome::Done], _) => {
            format!("a sandbox used {BEYOND_MIB} MiB under a limit of {LIMIT_MIB} MiB")
        }
        ([Outcome::Done], _) => {
            format!("a sandbox over its limit ended with no kill in memory.events: {}", ending.message)
        }
        _ => format!(
            "a sandbox could not use {WITHIN_MIB} MiB under a limit of {LIMIT_MIB} MiB: {}",
            ending.message
        ),
    };
    Finding::Disproven(Fault::new(seen, CHECK_RUNSC))
}

#[cfg(test)]
mod tests {
    use super::*;
    use model::sandbox::Ending;

    #[test]
    fn only_both_halves_together_prove_it() {
        let proven = |done: usize, diagnostic| {
            let ending = Ending { exit_code: Some(137), diagnostic, ..Ending::default() };
            matches!(judge(&Trial { outcomes: vec![Outcome::Done; done], ending }), Finding::Proven(_))
        };
        let killed = Some(Diagnostic::MemoryLimitExceeded);
        assert!(proven(1, killed));
        assert!(
            !proven(0, killed)
                && !proven(2, killed)
                && !proven(2, None)
                && !proven(1, Some(Diagnostic::ProcessExited))
        );
    }
}
