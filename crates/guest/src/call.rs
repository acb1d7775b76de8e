//! Which code serves which file call.

use std::fs::File;

use super::{
    defaults::Defaults,
    export::Export,
    files::Files,
    import::{Import, Manner},
    protocol::Call,
    refusal::Result,
};

pub fn serve(defaults: &Defaults, channel: &mut File, path: &str, call: Call) -> Result<()> {
    let (files, path) = (&mut Files { defaults, channel }, &defaults.cwd.join(path));
    match call {
        Call::Upload { parents, overwrite } => {
            Import::run(files, path, parents, if overwrite { Manner::Overwrite } else { Manner::Add })
        }
        Call::Import { follow } => Import::run(files, path, false, Manner::Exact { follow }),
        Call::Download => Export::new(files, false).run(path, true),
        Call::Export { follow } => Export::new(files, true).run(path, follow),
        other => files.call(path, other),
    }
}
