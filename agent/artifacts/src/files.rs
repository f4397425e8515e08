//! Reads files, and replaces them so that a power cut leaves the old one or the new one.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::fs::{
    DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown, symlink,
};
use std::path::{Path, PathBuf};

use model::{Digest, Hasher, Problem, Result};
use tempfile::TempDir;

const BUFFER_BYTES: usize = 256 << 10;

/// Explains a failed file operation. `verb` completes "cannot ...".
pub fn problem(verb: &str, path: &Path, error: &io::Error) -> Problem {
    let (cause, fix) = match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => (
            "the disk is full (no space left on the device)".to_owned(),
            "Free some space on that file system, then run the command again.",
        ),
        ErrorKind::ReadOnlyFilesystem => (error.to_string(), "Mount that file system read-write."),
        ErrorKind::PermissionDenied => {
            (error.to_string(), "Run as root. If you did, check `lsattr` and the security policy.")
        }
        ErrorKind::NotFound => ("it does not exist".to_owned(), "Check the path."),
        ErrorKind::FileTooLarge if error.raw_os_error().is_none() => {
            (error.to_string(), "Check that this is the right file.")
        }
        ErrorKind::IsADirectory | ErrorKind::NotADirectory | ErrorKind::AlreadyExists => {
            (error.to_string(), "Check the path, and move away what stands in its place.")
        }
        _ => (error.to_string(), "Check the path, and the kernel log for disk errors."),
    };
    Problem::new(format!("cannot {verb} {}", path.display()), cause, fix)
}

/// Adds [`problem`]'s explanation to an I/O result.
pub trait Explain<T> {
    fn or_explain(self, verb: &str, path: &Path) -> Result<T>;
}

impl<T> Explain<T> for io::Result<T> {
    fn or_explain(self, verb: &str, path: &Path) -> Result<T> {
        self.map_err(|error| problem(verb, path, &error))
    }
}

/// `None` if there is nothing at the path.
pub fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        other => other.map(Some),
    }
}

pub fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    unless_missing(fs::read(path)).or_explain("read", path)
}

/// For a file that people write, such as a list or a certificate.
pub const MAX_TEXT_BYTES: usize = 1 << 20;

/// As [`fs::read`], but a file over the `limit` is an error, and is not read to its end.
pub fn read_up_to(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    let fits = |length: u64| {
        if length <= limit as u64 {
            return Ok(());
        }
        let cause = format!("it is larger than {} MiB", limit >> 20);
        Err(io::Error::new(ErrorKind::FileTooLarge, cause))
    };
    fits(file.metadata()?.len())?;
    let bytes = read_one_past(file, limit)?;
    fits(bytes.len() as u64).map(|()| bytes)
}

/// Stops one byte past the `limit`, so that the caller can tell that there was too much.
pub(crate) fn read_one_past(reader: impl Read, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn read_at_most(path: &Path, limit: usize) -> Result<Vec<u8>> {
    read_up_to(path, limit).or_explain("read", path)
}

pub fn digest(path: &Path) -> io::Result<Digest> {
    let mut hasher = Hasher::default();
    io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, File::open(path)?), &mut hasher)?;
    Ok(hasher.finish())
}

/// Copies `source` into `file`, and gives the digest of what it has copied.
pub(crate) fn copy_and_digest(source: impl Read, file: &mut File) -> io::Result<Digest> {
    let mut source = BufReader::with_capacity(BUFFER_BYTES, source);
    let mut hasher = Hasher::default();
    loop {
        let bytes = source.fill_buf()?;
        if bytes.is_empty() {
            return Ok(hasher.finish());
        }
        hasher.update(bytes);
        file.write_all(bytes)?;
        let length = bytes.len();
        source.consume(length);
    }
}

/// The directories that [`make_directory`] would create, outermost first.
pub fn missing_directories(path: &Path) -> Vec<PathBuf> {
    let mut missing: Vec<_> = path.ancestors().take_while(|dir| !dir.exists()).collect();
    missing.reverse();
    missing.into_iter().map(Path::to_owned).collect()
}

/// Gives `mode` to the directory if it is new, and 0755 to new parents, whatever the umask.
pub fn make_directory(path: &Path, mode: u32) -> Result<()> {
    for directory in missing_directories(path) {
        let mode = if directory == path { mode } else { 0o755 };
        let make = || match DirBuilder::new().mode(mode).create(&directory) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists && directory.is_dir() => Ok(()),
            result => result
                .and_then(|()| fs::set_permissions(&directory, Permissions::from_mode(mode)))
                .and_then(|()| sync_parent(&directory)),
        };
        make().or_explain("create the directory", &directory)?;
    }
    Ok(())
}

pub fn set_mode(path: &Path, mode: u32) -> Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode)).or_explain("change the mode of", path)
}

/// Renames it within its directory, so nothing in it is lost or copied.
pub fn set_aside(path: &Path) -> Result<PathBuf> {
    let names = (1..).map(|number| path.with_added_extension(format!("nodegraft-kept-{number}")));
    let free = names.into_iter().find(|name| name.symlink_metadata().is_err()).unwrap_or_default();
    fs::rename(path, &free).or_explain("move away", path)?;
    Ok(free)
}

/// A hidden directory in `directory`, which is removed when the value is dropped.
pub(crate) fn scratch_directory(directory: &Path) -> Result<TempDir> {
    let scratch = tempfile::Builder::new().prefix(".nodegraft-").tempdir_in(directory);
    scratch.or_explain("write in", directory)
}

pub(crate) fn parent(path: &Path) -> &Path {
    match path.parent() {
        Some(parent) if parent.as_os_str().is_empty() => Path::new("."),
        parent => parent.unwrap_or(Path::new("/")),
    }
}

fn sync_parent(path: &Path) -> io::Result<()> {
    sync(&File::open(parent(path))?)
}

/// On macOS this asks the drive itself to flush, which a network share refuses to pass on.
fn sync(file: &File) -> io::Result<()> {
    const ENOTSUP_ON_MACOS: i32 = 45;
    match file.sync_all() {
        Err(error)
            if cfg!(target_vendor = "apple") && error.raw_os_error() == Some(ENOTSUP_ON_MACOS) =>
        {
            Ok(())
        }
        result => result,
    }
}

/// A file or link that waits beside its path until it is committed, and vanishes otherwise.
///
/// Its name is fixed, so what a crash leaves is reused and never piles up. Whoever writes a path
/// therefore holds the lock that covers it.
pub struct Staged {
    path: PathBuf,
    waiting: Option<PathBuf>,
}

impl Staged {
    pub fn name_for(path: &Path) -> PathBuf {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        parent(path).join(format!(".{name}.nodegraft-new"))
    }

    fn beside(path: &Path) -> Result<(Self, PathBuf)> {
        make_directory(parent(path), 0o755)?;
        let waiting = Self::name_for(path);
        unless_missing(fs::remove_file(&waiting)).or_explain("write", path)?;
        Ok((Self { path: path.to_owned(), waiting: Some(waiting.clone()) }, waiting))
    }

    pub fn file<T>(
        path: &Path,
        mode: u32,
        fill: impl FnOnce(&mut File) -> io::Result<T>,
    ) -> Result<(Self, T)> {
        let (staged, waiting) = Self::beside(path)?;
        let write = || {
            let mut file =
                OpenOptions::new().write(true).create_new(true).mode(0o600).open(waiting)?;
            let result = fill(&mut file)?;
            file.set_permissions(Permissions::from_mode(mode))?;
            sync(&file)?;
            Ok(result)
        };
        Ok((staged, write().or_explain("write", path)?))
    }

    pub fn bytes(path: &Path, mode: u32, bytes: &[u8]) -> Result<Self> {
        Ok(Self::file(path, mode, |file| file.write_all(bytes))?.0)
    }

    /// `owner` is a user and a group.
    pub fn copy(path: &Path, mode: u32, owner: Option<(u32, u32)>, source: &Path) -> Result<Self> {
        let mut source = File::open(source).or_explain("read", source)?;
        let fill = |file: &mut File| {
            io::copy(&mut source, file)?;
            match owner {
                Some((user, group)) => fchown(file, Some(user), Some(group)),
                None => Ok(()),
            }
        };
        Ok(Self::file(path, mode, fill)?.0)
    }

    pub fn link(path: &Path, target: &str) -> Result<Self> {
        let (staged, waiting) = Self::beside(path)?;
        symlink(target, waiting).or_explain("write", path)?;
        Ok(staged)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Where the new content can be read before it is committed.
    pub fn waiting(&self) -> &Path {
        self.waiting.as_deref().unwrap_or(&self.path)
    }

    pub fn commit(mut self) -> Result<()> {
        if let Some(waiting) = &self.waiting {
            fs::rename(waiting, &self.path).or_explain("write", &self.path)?;
        }
        self.waiting = None;
        sync_parent(&self.path).or_explain("write", &self.path)
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        if let Some(waiting) = &self.waiting {
            let _ = fs::remove_file(waiting);
        }
    }
}

pub fn write(path: &Path, mode: u32, bytes: &[u8]) -> Result<()> {
    Staged::bytes(path, mode, bytes)?.commit()
}

/// Replaces the text of a file that others own too. It keeps owner and mode, and follows a link.
pub fn rewrite(path: &Path, bytes: &[u8]) -> Result<()> {
    let path = &fs::canonicalize(path).or_explain("read", path)?;
    let meta = fs::metadata(path).or_explain("read", path)?;
    let fill = |file: &mut File| {
        file.write_all(bytes)?;
        fchown(file, Some(meta.uid()), Some(meta.gid()))
    };
    Staged::file(path, meta.mode() & 0o7777, fill)?.0.commit()
}

/// Removes one file or link. It never descends, so it cannot cross a mount.
pub fn remove(path: &Path) -> Result<()> {
    match unless_missing(fs::remove_file(path)).or_explain("remove", path)? {
        Some(()) => sync_parent(path).or_explain("remove", path),
        None => Ok(()),
    }
}

/// The regular files in a directory, links to them included, in name order.
pub fn list(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut files: Vec<_> =
        entries.map(|entry| entry.path()).filter(|path| path.is_file()).collect();
    files.sort();
    files
}
