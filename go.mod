module ipoibd

go 1.26
