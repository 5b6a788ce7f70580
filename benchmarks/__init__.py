"""Speed and quality comparisons of vwlda with other libraries, the peers. Run `make bench DATA=DIRECTORY`."""
