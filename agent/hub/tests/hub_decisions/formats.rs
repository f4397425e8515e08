//! What the first release stored opens whole.

use kit::formats::assert_kept;
use nodegraft_hub::control::ipam::ClaimSpec;
use nodegraft_hub::control::pools::PoolUsage;
use nodegraft_hub::key_file::KeyFile;

#[test]
fn claims_pools_and_the_hubs_key_open_whole() {
    assert_kept::<ClaimSpec>("1/overlay-claim.json");
    assert_kept::<PoolUsage>("1/overlay-pool.json");
    assert_kept::<KeyFile>("1/hub-key.json");
}
