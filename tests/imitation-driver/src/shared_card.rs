//! One card for several processes, which have its identity and its count of used bytes in common.
//!
//! Each keeps its own count in a file of the folder that `IMITATION_SHARED_CARD` names, and has that
//! file locked. So a stopped process keeps its memory, and a dead one loses it. None waits for another,
//! and two that allocate in the same instant may both get the last bytes.

use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::{env, process};

const WRITABLE: &str = "IMITATION_SHARED_CARD names a folder that can be written";

pub struct SharedCard {
    folder: PathBuf,
    own_path: PathBuf,
    own: File,
}

impl SharedCard {
    pub fn join() -> Option<Self> {
        let folder = PathBuf::from(env::var_os("IMITATION_SHARED_CARD")?);
        let own_path = folder.join(process::id().to_string());
        let own = fs::create_dir_all(&folder).and_then(|()| File::create(&own_path));
        let own = own.and_then(|file| file.lock().map(|()| file)).expect(WRITABLE);
        Some(Self { folder, own_path, own })
    }

    pub fn id(&self) -> u128 {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(&self.folder);
        u128::from(hash) << 64
    }

    pub fn publish(&self, used: usize) {
        self.own.write_all_at(&used.to_ne_bytes(), 0).expect(WRITABLE);
    }

    pub fn used_by_others(&self) -> usize {
        let paths = fs::read_dir(&self.folder).expect(WRITABLE).flatten().map(|it| it.path());
        paths.filter(|path| *path != self.own_path).filter_map(|path| used_by(&path)).sum()
    }
}

/// `None` if its process has ended.
fn used_by(path: &Path) -> Option<usize> {
    let (file, mut bytes) = (File::open(path).ok()?, [0; _]);
    file.try_lock_shared().err()?;
    file.read_exact_at(&mut bytes, 0).ok().map(|()| usize::from_ne_bytes(bytes))
}
