//! What is suggested for a word that the command line does not know. Pure.
//!
//! No hint names a hidden command, or a flag that weakens a sandbox: a person who follows it has not chosen that.

use std::ffi::OsString;

use clap::{
    Command, Error,
    error::{ContextKind, ContextValue, ErrorKind},
};

const WEAKENING: [&str; 3] = ["--host-network", "--allow-new-privileges", "--unrestricted"];

/// The commands that it applies to, Docker's flags, and what to do in their place.
const FLAGS: [(&str, &str, &str); 24] = [
    (
        "run",
        "-v --volume --volumes-from",
        "mount a directory read-only with --mount PATH=host:DIR, or copy files in and out with `holdfast cp`",
    ),
    (
        "run",
        "-P --publish-all --expose --link",
        "name each port with -p PORT:PORT, or reach a running sandbox with `holdfast port-forward`",
    ),
    (
        "run exec",
        "--privileged --cap-add --userns --pid --ipc --uts --cgroupns",
        "a sandbox gets no more privileges; root in it has Docker's default capabilities, but for NET_RAW",
    ),
    (
        "run",
        "--security-opt",
        "no-new-privileges is the default, and gVisor takes the place of seccomp and AppArmor",
    ),
    ("kill", "-1 -2 -3 -6 -9", "name the signal with --signal; with none, the sandbox is killed"),
    ("run", "--cap-drop", "run as a user other than root, with --user"),
    ("run", "--device --gpus", "a sandbox has no devices of the node's"),
    ("run", "--tmpfs", "/dev/shm is in memory, and --shm-size sets its size; with --read-only, /tmp is too"),
    ("run", "--storage-opt", "--ephemeral-storage sets the size of the root"),
    (
        "run",
        "--memory-swap --memory-reservation --memory-swappiness --oom-kill-disable",
        "--memory is the one limit on memory, and allows no swap",
    ),
    ("run", "-c --cpu-shares --cpu-quota --cpu-period --cpuset-cpus", "--cpus is the one limit on CPU"),
    (
        "run",
        "--ulimit",
        "--pids-limit bounds processes, and the workload can lower its own limits with `ulimit`",
    ),
    (
        "run",
        "--dns --dns-search --dns-option",
        "the node's network.upstream_dns resolves names, and --add-host gives a name an address",
    ),
    (
        "run",
        "--restart --health-cmd --health-interval",
        "a sandbox runs once; follow it with `holdfast wait`, and run it again",
    ),
    ("run pull", "--platform", "images are pulled for the node's own architecture"),
    ("run", "--runtime", "every sandbox runs in gVisor"),
    (
        "run",
        "--pull",
        "a tag is looked up at each run; name a digest to pin an image, or fetch it ahead with `holdfast pull`",
    ),
    ("run", "--stop-timeout --stop-signal", "use `holdfast stop --time` or `holdfast kill --signal`"),
    ("run", "--cidfile", "give it a name with --name, or keep the id that --detach prints"),
    ("run", "--group-add", "write --user USER:GROUP, or list the user in the image's /etc/group"),
    ("run", "--log-driver --log-opt -a --attach", "the output is always kept; read it with `holdfast logs`"),
    (
        "ps images inspect stats status",
        "--format -f --no-trunc",
        "print JSON with --json, and pick from it with a program such as jq",
    ),
    ("ps", "-s --size", "`holdfast stats` shows what each sandbox has written"),
    (
        "logs",
        "--since --until -t --timestamps",
        "use --tail; the API's ReadOutput has the time of each piece",
    ),
];

/// Docker's commands, and what to do in their place.
const COMMANDS: [(&str, &str); 16] = [
    ("create start restart", "a sandbox runs once; make one with `holdfast run --detach`"),
    ("attach", "follow its output with `holdfast logs --follow`, or open a shell with `holdfast exec -it`"),
    (
        "build tag push",
        "holdfast builds no images; it runs them from a registry, or as oci:DIR or docker-archive:FILE",
    ),
    ("load import", "`holdfast pull docker-archive:FILE` puts a saved image in the cache"),
    ("rmi image", "see `holdfast images --help`"),
    ("container", "leave that word out, as in `holdfast ps`"),
    ("top", "use `holdfast exec ID ps`, or `holdfast stats`"),
    ("info version", "use `holdfast status`"),
    ("system prune", "see `holdfast status`, `holdfast rm` and `holdfast images prune`"),
    ("export diff", "`holdfast cp ID:/ -` writes a sandbox's files as a tar stream"),
    (
        "save snapshot",
        "`holdfast commit` makes a snapshot, and `holdfast snapshots export` writes it as an image",
    ),
    ("restore", "`holdfast fork snapshot:NAME` goes on from a checkpoint"),
    (
        "update rename",
        "a running sandbox can change only its time limits and its policy, with `holdfast extend` and `holdfast egress set`",
    ),
    ("events", "the agent logs each start and end; `holdfast wait` waits for one"),
    ("network volume compose", "each sandbox has a network and files of its own; see `holdfast run --help`"),
    (
        "login",
        "holdfast reads the logins in Docker's config.json, or in the file that images.auth_file names",
    ),
];

fn lists(words: &str, word: &str) -> bool {
    words.split(' ').any(|one| one == word)
}

/// A script that sets a host name as for Docker must not get the help, and with it success.
pub fn misreading(words: &[OsString], error: &Error) -> Option<&'static str> {
    let asks_for_help = error.kind() == ErrorKind::DisplayHelp;
    let is_hostname =
        |[flag, value]: &[OsString; 2]| flag == "-h" && !value.as_encoded_bytes().starts_with(b"-");
    (asks_for_help
        && words.first().is_some_and(|first| first == "run")
        && words.array_windows().any(is_hostname))
    .then_some("-h asks for help here; write --hostname NAME")
}

/// `command` is the first word of the command line, and `all` has every command.
pub fn improve(mut error: Error, all: &Command, command: &str) -> Error {
    let word = |kind| error.get(kind).map(ToString::to_string).unwrap_or_default();
    let (flag, unknown_command) = (word(ContextKind::InvalidArg), word(ContextKind::InvalidSubcommand));
    let is_unknown = error.kind() == ErrorKind::UnknownArgument;
    let for_a_flag = FLAGS
        .iter()
        .find(|(commands, flags, _)| is_unknown && lists(commands, command) && lists(flags, &flag));
    let for_a_command =
        COMMANDS.iter().find(|(words, _)| unknown_command == command && lists(words, command));
    let advice = for_a_flag.map(|row| row.2).or(for_a_command.map(|row| row.1));

    let hidden: Vec<&str> =
        all.get_subcommands().filter(|one| one.is_hide_set()).map(Command::get_name).collect();
    let is_fit = |hint: &str| {
        let mut words = hint.split([' ', '\'']);
        advice.is_none() && !words.any(|word| WEAKENING.contains(&word) || hidden.contains(&word))
    };
    let mut was_cut = false;
    for kind in [ContextKind::SuggestedArg, ContextKind::SuggestedSubcommand, ContextKind::Suggested] {
        let Some(hints) = error.remove(kind) else { continue };
        let kept = match hints.clone() {
            ContextValue::Strings(mut hints) => {
                hints.retain(|hint| is_fit(hint));
                (!hints.is_empty()).then_some(ContextValue::Strings(hints))
            }
            other => Some(other).filter(|hint| is_fit(&hint.to_string())),
        };
        was_cut |= kept.as_ref() != Some(&hints);
        kept.map(|kept| error.insert(kind, kept));
    }
    // The line of usage repeats the flag that was suggested.
    if was_cut {
        error.remove(ContextKind::Usage);
    }
    advice.map(|advice| error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![advice.into()])));
    error
}
