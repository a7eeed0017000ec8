package daemon

import (
	"fmt"
	"os"
	"runtime/pprof"
)

// profileVariable names a file for a CPU profile of the whole run, such as a
// profile-guided build takes.
const profileVariable = "IPOIBD_CPUPROFILE"

func startProfile() (stop func(), err error) {
	path := os.Getenv(profileVariable)
	if path == "" {
		return func() {}, nil
	}
	file, err := os.Create(path)
	if err != nil {
		return nil, fmt.Errorf("%w: correct or unset %s", err, profileVariable)
	}
	if err := pprof.StartCPUProfile(file); err != nil {
		_ = file.Close()
		return nil, fmt.Errorf("start the CPU profile: %w", err)
	}
	return func() {
		pprof.StopCPUProfile()
		_ = file.Close()
	}, nil
}
